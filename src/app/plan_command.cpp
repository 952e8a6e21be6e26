#include "app/commands.h"
#include "app/plan_report.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "cpu/cpu_backend.h"
#include "train/online/rewards.h"
#include "train/plan/remedies.h"

namespace preftune::app {
namespace {

runtime::Machine machine_of(const Options& options, const runtime::RuntimeSettings& runtime) {
  runtime::Machine machine = runtime.device == runtime::DeviceKind::kCpu
                                 ? runtime::cpu_machine()
                                 : runtime::typical_gpu_machine(runtime.device_memory);
  if (options.given("gpu")) {
    if (!machine.gpu) options.refuse("gpu", "but device is cpu. Keep one of the two.");
    const std::optional<runtime::Machine> card = runtime::gpu_machine(options.text("gpu"));
    if (!card)
      options.refuse(
          "gpu", fmt::format("which is not among {}. Name the nearest, and set device_memory.", runtime::known_gpus()));
    machine = *card;
  }
  machine.ranks = static_cast<int>(options.integer("ranks"));
  machine.ranks_per_node = static_cast<int>(options.integer("ranks_per_node"));
  if (!machine.gpu) machine.memory /= std::min(machine.ranks, machine.ranks_per_node);
  machine.memory = runtime.device_memory.value_or(machine.memory);
  return machine;
}

DType precision_on(const runtime::Machine& machine, const runtime::RuntimeSettings& runtime) {
  if (runtime.precision == DType::kBf16 && !machine.runs_bf16) {
    throw InputError("the {} cannot compute in bf16. Set precision to auto, fp16 or fp32.", machine.name);
  }
  // For CPUs, the nodes are taken to be like this host.
  if (!machine.gpu && !runtime.precision && !make_cpu_backend(1)->info().fast_bf16) return DType::kFp32;
  return runtime.precision.value_or(machine.runs_bf16 ? DType::kBf16 : DType::kFp16);
}

}  // namespace

void run_plan(const parallel::World& world, const Options& options) {
  train::TrainSettings settings;
  runtime::Machine machine;
  world.run_and_agree([&] {
    settings = train_settings(options);
    machine = machine_of(options, settings.job.runtime);
  });
  if (settings.job.data.shape == data::RowShape::kRanking && !options.given("max_replies")) {
    log_info("rows       taken to be pairs. For rankings, set max_replies.");
    settings.job.data.max_replies = 2;
  }
  const load::ModelSource model = load::open_model(world, settings.job.model, hf::ModelParts::kConfig);
  if (!settings.job.online) {
    world.run_and_agree([&] { settings.job.data.limits = model.within_positions(settings.job.data.limits); });
  }
  std::optional<load::Blueprint> reference;
  if (!settings.job.reference_name_or_path.empty()) {
    reference.emplace(
        load::open_model(world, model.reference_settings(settings.job.reference_model()), hf::ModelParts::kConfig));
  }
  const std::optional<load::ModelSource> reward_model =
      train::open_reward_model(world, settings.job, hf::ModelParts::kConfig);
  world.on_first_rank([&] {
    const train::Workload workload = train::Workload::at_most(settings.job, settings.batch_size_on(machine.ranks));
    const train::PlannedJob job{
        settings,  precision_on(machine, settings.job.runtime), load::Blueprint(model),
        reference, workload.with_samples(settings.job, model),  train::blueprint_of(reward_model)};
    const train::Plan plan = train::make_plan(job, machine);
    const PlanReport report{job, machine, plan, plan.fits ? std::vector<std::string>{} : train::remedies(job, machine)};
    print_result(options.boolean("json") ? report.json() : report.text());
  });
}

}  // namespace preftune::app
