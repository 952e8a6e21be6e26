#include "app/commands.h"
#include "app/plan_report.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "cpu/cpu_backend.h"
#include "train/online/rewards.h"
#include "train/plan/remedies.h"

namespace preftune {
namespace {

Machine machine_of(const Options& options, const RuntimeSettings& runtime) {
  Machine machine = runtime.device == DeviceKind::kCpu ? cpu_machine() : typical_gpu_machine(runtime.device_memory);
  if (options.given("gpu")) {
    if (!machine.gpu) options.refuse("gpu", "but device is cpu. Keep one of the two.");
    const std::optional<Machine> card = gpu_machine(options.text("gpu"));
    if (!card)
      options.refuse("gpu",
                     fmt::format("which is not among {}. Name the nearest, and set device_memory.", known_gpus()));
    machine = *card;
  }
  machine.ranks = static_cast<int>(options.integer("ranks"));
  machine.ranks_per_node = static_cast<int>(options.integer("ranks_per_node"));
  if (!machine.gpu) machine.memory /= std::min(machine.ranks, machine.ranks_per_node);
  machine.memory = runtime.device_memory.value_or(machine.memory);
  return machine;
}

DType precision_on(const Machine& machine, const RuntimeSettings& runtime) {
  if (runtime.precision == DType::kBf16 && !machine.runs_bf16) {
    throw InputError("the {} cannot compute in bf16. Set precision to auto, fp16 or fp32.", machine.name);
  }
  // For CPUs, the nodes are taken to be like this host.
  if (!machine.gpu && !runtime.precision && !make_cpu_backend(1)->info().fast_bf16) return DType::kFp32;
  return runtime.precision.value_or(machine.runs_bf16 ? DType::kBf16 : DType::kFp16);
}

}  // namespace

void run_plan(const World& world, const Options& options) {
  TrainSettings settings;
  Machine machine;
  world.together([&] {
    settings = train_settings(options);
    machine = machine_of(options, settings.job.runtime);
  });
  if (settings.job.data.shape == RowShape::kRanking && !options.given("max_replies")) {
    log_info("rows       taken to be pairs. For rankings, set max_replies.");
    settings.job.data.max_replies = 2;
  }
  const ModelSource model = open_model(world, settings.job.model, ModelParts::kConfig);
  if (!settings.job.online) {
    world.together([&] { settings.job.data.limits = model.within_positions(settings.job.data.limits); });
  }
  std::optional<Blueprint> reference;
  if (!settings.job.reference_name_or_path.empty()) {
    reference.emplace(open_model(world, model.reference_settings(settings.job), ModelParts::kConfig));
  }
  const std::optional<ModelSource> reward_model = open_reward_model(world, settings.job, ModelParts::kConfig);
  world.on_first_rank([&] {
    const Workload workload = Workload::at_most(settings.job, settings.batch_size_on(machine.ranks));
    const PlannedJob job{settings,  precision_on(machine, settings.job.runtime), Blueprint(model),
                         reference, workload.with_samples(settings.job, model),  blueprint_of(reward_model)};
    const Plan plan = make_plan(job, machine);
    const PlanReport report{job, machine, plan, plan.fits ? std::vector<std::string>{} : remedies(job, machine)};
    print_result(options.boolean("json") ? report.json() : report.text());
  });
}

}  // namespace preftune
