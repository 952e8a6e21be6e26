#include "session/session.h"

#include <utility>

#include "base/log.h"
#include "runtime/gpu_check.h"
#include "runtime/vendor_attention.h"
#include "session/prepare_device.h"

namespace preftune::session {
namespace {

std::optional<load::Blueprint> blueprint_of(const std::optional<load::ModelSource>& source) {
  return source ? std::optional(load::Blueprint(*source)) : std::nullopt;
}

}  // namespace

Session::Session(const parallel::World& world, const runtime::RuntimeSettings& runtime,
                 const load::ModelSettings& model)
    : world_(world), parts_(hf::ModelParts::kAll) {
  hardware_.emplace(world, runtime);
  machine_ = hardware_->machine();
  precision_ = hardware_->device().compute_type();
  open_policy(model);
}

Session::Session(const parallel::World& world, const runtime::RuntimeSettings& runtime,
                 const load::ModelSettings& model, runtime::Machine machine)
    : world_(world), parts_(hf::ModelParts::kConfig), machine_(std::move(machine)) {
  world.run_and_agree([&] { precision_ = runtime::precision_on(machine_, runtime.precision); });
  open_policy(model);
}

void Session::open_policy(const load::ModelSettings& settings) {
  const Timers::Phase phase(&world_.timers(), "loading");
  models_.policy = load::open_model(world_, settings, parts_);
}

void Session::open_other_models(const job::JobSettings& settings) {
  models_.reference = job::open_reference(world_, settings, models_.policy, parts_);
  if (settings.online) models_.reward_model = job::open_reward_model(world_, settings.online->rewards, parts_);
  models_.teacher = job::open_teacher(world_, settings, models_.policy, parts_);
}

plan::PlannedJob Session::describe(const job::JobSettings& settings, const plan::Workload& workload,
                                   const std::optional<plan::Training>& training) const {
  plan::PlannedJob job{.settings = settings,
                       .training = training,
                       .precision = precision_,
                       .workload = workload.with_samples(settings, models_.policy),
                       .model = load::Blueprint(models_.policy),
                       .reference = blueprint_of(models_.reference),
                       .reward_model = blueprint_of(models_.reward_model)};
  if (models_.teacher) {
    const load::ModelSource& teacher = models_.teacher->source;
    teacher.check_length(job.workload.longest_text, "the sum of max_prompt_length and max_completion_length");
    job.teacher.emplace(teacher);
  }
  return job;
}

void Session::join_mesh() {
  require(hardware_.has_value(), "a session on real hardware starts once");
  runtime_.emplace(std::move(*hardware_), chosen_.layout);
  hardware_.reset();
}

void Session::start(const job::JobSettings& settings, const plan::Workload& workload,
                    const std::optional<plan::Training>& training, const std::optional<runtime::Layout>& recorded) {
  std::optional<plan::PlannedJob> job;
  {
    const parallel::World::Phase phase(world_, "planning", "plan");
    world_.run_and_agree(
        [&] { chosen_ = plan::plan_to_run(job.emplace(describe(settings, workload, training)), machine_, recorded); });
  }
  // A row that is read, and not sampled, has had its warning.
  if (const std::optional<int64_t> positions = models_.policy.config.positions;
      settings.online && positions && job->workload.longest_text > *positions) {
    log_warning(
        "a prompt and its completion can reach {} tokens, which is more than the model's max_position_embeddings of "
        "{}. Lower max_completion_length{} or max_prompt_length.",
        job->workload.longest_text, *positions, job->workload.reset_tokens > 0 ? ", max_reset_length" : "");
  }
  join_mesh();
  const parallel::World::Phase phase(world_, "preparing the device", "loading");
  const auto dry_run = [&](const OperationObserver& observer) {
    plan::DryRun(*job, machine_, chosen_.layout, runtime().mesh().rank(), observer).run(chosen_.layout);
  };
  runtime::check_gpu(runtime(), dry_run);
  runtime::adopt_vendor_attention(runtime_.value(), dry_run, job->workload.longest_text, chosen_.has_room_for_cudnn);
  prepare_device(runtime(), chosen_);
}

void Session::start_generating(const runtime::LayoutSettings& layout, const generate::GenerationSettings& generation,
                               int64_t sequences, int64_t group) {
  chosen_.layout = runtime::possible_layouts(layout, machine_.ranks, machine_.ranks_per_node).front();
  chosen_.layout.micro_batch_tokens = machine_.enough_tokens();
  join_mesh();
  runtime::check_gpu(runtime(), [&](const OperationObserver& observer) {
    plan::ShapeRank rank(machine_, chosen_.layout, precision_, runtime().mesh().rank(), observer);
    train::FrozenModel policy(rank.place(), load::Blueprint(models_.policy), {});
    const int64_t prompt = generate::CacheLimits().prefill_tokens;
    for (const int64_t at_once : {sequences, int64_t{1}}) {
      plan::dry_run_generation(rank.place(), policy.model.decoder, generation,
                               generate::cache_limits(generation, at_once, prompt, group), group, prompt);
    }
  });
}

train::FrozenModel Session::load_frozen_policy(const job::MicroBatchSettings& micro_batches) {
  return {runtime(), models_.policy, micro_batches, chosen_.positions};
}

std::unique_ptr<train::FrozenModel> Session::load_teacher(train::BatchRunner& student) {
  const job::TeacherSource& teacher = models_.teacher.value();
  auto loaded = std::make_unique<train::FrozenModel>(runtime(), teacher.source, student.settings(), chosen_.positions);
  student.set_teacher({&loaded->model, teacher.compared_tokens});
  log_info("teacher    {}, compared over {} tokens", teacher.source.name, teacher.compared_tokens);
  return loaded;
}

bool Session::snapshot_fits() {
  const plan::Usage& usage = chosen_.usage;
  const int64_t ranks = world_.node().size();
  const int64_t planned = machine_.gpu ? usage.pinned : chosen_.needed() + chosen_.spare;
  // A CPU's pool costs nothing until it is touched, and only the state has been.
  const int64_t still_to_come = machine_.gpu ? 0 : usage.reserve - usage.state.total();
  // An eighth is left to the programs, their rows and the files on their way to the disk.
  const bool fits = ranks * (planned + usage.snapshot) <= runtime::host_memory_bytes() / 8 * 7 &&
                    ranks * (still_to_come + usage.snapshot) <= runtime::available_host_bytes() / 8 * 7 &&
                    (machine_.gpu || planned + usage.snapshot <= machine_.memory);
  return world_.all().max(fits ? 0 : 1) == 0;
}

}  // namespace preftune::session
