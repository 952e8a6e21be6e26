#include "app/commands.h"
#include "app/plan_report.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "job/intervals.h"
#include "plan/longest_row.h"
#include "plan/remedies.h"
#include "session/session.h"

namespace preftune::app {
namespace {

runtime::Machine machine_of(const cli::Options& options, const runtime::RuntimeSettings& runtime) {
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
  machine.apply(runtime);
  machine.ranks = static_cast<int>(options.integer("ranks"));
  machine.ranks_per_node = static_cast<int>(options.integer("ranks_per_node"));
  if (options.given("host_memory")) {
    if (!machine.gpu) options.refuse("host_memory", "but device is cpu. Give a rank's share as device_memory.");
    machine.host_memory = options.bytes("host_memory");
  }
  if (!machine.gpu) machine.memory /= std::min(machine.ranks, machine.ranks_per_node);
  machine.memory = runtime.device_memory.value_or(machine.memory);
  return machine;
}

std::optional<RunLength> length_of(const cli::Options& options, const job::TrainSettings& settings,
                                   int64_t batch_size) {
  const bool has_rows = options.given("dataset_rows");
  if (!has_rows && settings.step_limit(batch_size) == 0) return std::nullopt;
  const int64_t epoch = has_rows
                            ? ceil_div(options.integer("dataset_rows"), batch_size / settings.job.samples_per_row())
                            : settings.step_limit(batch_size);
  const job::Intervals intervals(settings, epoch, batch_size);
  const int64_t saves = job::most_saves(settings, intervals, 0);
  return RunLength{intervals.total_steps(), std::min(saves, job::checkpoints_kept(settings, saves) + 1)};
}

}  // namespace

void run_plan(const parallel::World& world, const cli::Options& options) {
  job::TrainSettings settings;
  runtime::Machine machine;
  world.run_and_agree([&] {
    settings = train_settings(options);
    machine = machine_of(options, settings.job.runtime);
  });
  if (settings.job.data.shape == data::RowShape::kRanking && !options.given("max_replies")) {
    log_info("rows       taken to be pairs. For rankings, set max_replies.");
    settings.job.data.max_replies = 2;
  }
  session::Session session(world, settings.job.runtime, settings.job.model, machine);
  session.open_other_models(settings.job);
  world.on_first_rank([&] {
    data::LengthLimits& limits = settings.job.data.limits;
    if (!settings.job.online) limits = session.models().policy.within_positions(limits);
    const int64_t batch_size = settings.batch_size_on(machine.ranks);
    const plan::Workload workload = plan::Workload::at_most(settings.job, batch_size);
    const plan::PlannedJob job = session.describe(settings.job, workload, plan::Training::of(settings));
    const plan::Plan plan = plan::make_plan(job, machine);
    const int64_t pinned = machine.of_node(plan.chosen.usage.pinned);
    if (plan.fits && pinned > machine.host_memory.value_or(pinned)) {
      options.refuse("host_memory",
                     fmt::format("but offloading must pin {} on a node. Ask for more memory, or use more nodes.",
                                 format_bytes(pinned)));
    }
    const PlanReport report{job,
                            settings.run,
                            machine,
                            plan,
                            plan.fits ? std::vector<std::string>{} : plan::remedies(job, machine),
                            plan::longest_that_fits(job, machine, plan.fits),
                            length_of(options, settings, batch_size)};
    print_result(options.boolean("json") ? report.json() : report.text());
  });
}

}  // namespace preftune::app
