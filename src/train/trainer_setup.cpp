// All that a Trainer checks, plans, loads and restores before its first step.
#include "base/error.h"
#include "text/template_clock.h"
#include "train/job_inputs.h"
#include "train/online/online_steps.h"
#include "train/prepare_device.h"
#include "train/reference.h"
#include "train/saving.h"
#include "train/saving_room.h"
#include "train/trainer.h"

namespace preftune::train {
namespace {

template <class Make>
auto in_phase(const parallel::World& world, std::string_view name, const Make& make) {
  const Timers::Phase phase(&world.timers(), name);
  return make();
}

// Also makes it the time that chat templates see.
int64_t agree_on_start_time(const parallel::World& world, const checkpoint::Checkpoint* resumed) {
  int64_t started = 0;
  world.run_and_agree([&] { started = resumed != nullptr ? start_time_of(*resumed) : std::time(nullptr); });
  started = world.all().max(started);
  text::pin_template_time(started);
  return started;
}

std::string run_id_of(const parallel::World& world, const checkpoint::Checkpoint* resumed) {
  const std::string fresh = agree_on_checkpoint_id(world);
  const std::string inherited = resumed != nullptr ? optional_note(*resumed, kRunNote) : "";
  return inherited.empty() ? fresh : inherited;
}

int64_t choose_batch_size(const parallel::World& world, const TrainSettings& settings,
                          const checkpoint::Checkpoint* resumed) {
  int64_t rows = 0;
  world.run_and_agree([&] {
    const bool inherits = resumed != nullptr && !settings.global_batch_size;
    rows = inherits ? global_batch_size_of(*resumed) : settings.batch_size_on(world.size());
  });
  return rows;
}

objectives::ObjectiveSettings choose_objective(const TrainSettings& settings, const checkpoint::Checkpoint* resumed) {
  objectives::ObjectiveSettings objective = settings.job.objective;
  if (resumed != nullptr && !settings.gives_kl_correction) {
    const hf::RunIdentity then = hf::RunIdentity::of_notes(resumed->state().notes);
    objective.grpo.use_bias_correction_kl = then.has(kKlCorrectionEntry) && then.text(kKlCorrectionEntry) == "true";
  }
  return objective;
}

// Each rank reads a share of the rows.
std::vector<int32_t> lengths_of(const parallel::World& world, const data::StoredRows& rows) {
  std::vector<double> lengths(rows.size());
  world.run_and_agree([&] {
    const Range mine = split(rows.size(), world.size(), world.rank());
    for (int64_t i = mine.begin; i < mine.end; ++i) lengths[i] = static_cast<double>(rows.store->row(i).tokens());
  });
  world.all().sum(std::span(lengths));
  return {lengths.begin(), lengths.end()};
}

data::RowOrder order_of(const parallel::World& world, const TrainSettings& settings, const data::StoredRows& rows,
                        int64_t batch_size) {
  const JobSettings& job = settings.job;
  const std::optional<uint64_t> seed = settings.shuffle ? std::optional(job.model.seed) : std::nullopt;
  if (job.packing) return data::RowOrder::packed(lengths_of(world, rows), batch_size * job.data.limits.row, seed);
  return {rows.size(), batch_size / job.samples_per_row(), seed};
}

}  // namespace

Trainer::Trainer(runtime::Hardware hardware, const TrainSettings& settings)
    : world_(hardware.world()),
      settings_(settings),
      source_(in_phase(world_, "loading", [&] { return load::open_model(world_, settings.job.model); })),
      output_(world_, settings, inputs_of(source_)),
      objective_settings_(choose_objective(settings, output_.resumed())),
      objective_(objectives::make_objective(objective_settings_)),
      started_(agree_on_start_time(world_, output_.resumed())),
      run_id_(run_id_of(world_, output_.resumed())),
      batch_size_(choose_batch_size(world_, settings, output_.resumed())),
      rows_(in_phase(world_, "rows", [&] { return JobRows(world_, settings, source_, *objective_, batch_size_); })),
      reference_(open_reference(world_, settings.job, source_)),
      reward_model_(open_reward_model(world_, settings.job)),
      order_(in_phase(world_, "rows", [&] { return order_of(world_, settings, rows_.training, batch_size_); })),
      calendar_(settings, order_.steps_per_epoch(), batch_size_),
      schedule_{settings.schedule, settings.learning_rate, calendar_.steps_in(settings.warmup_steps),
                calendar_.total_steps(), settings.last_learning_rate},
      best_(settings.best, rows_.held_out ? &*rows_.held_out : nullptr, output_.resumed()),
      identity_(identify(world_, opened_job(hardware.device().compute_type()))),
      continuation_(continue_earlier_run(opened_job(hardware.device().compute_type()))),
      plan_(plan(hardware)),
      runtime_(std::move(hardware), plan_.layout),
      guard_(settings.run, calendar_.total_steps()) {
  check_spares_inputs();
  if (continuation_.is_done) return;
  check_best_model();
  const parallel::World::Phase phase(world_, "loading the model", "loading");
  Device& device = runtime_.device();
  if (settings.run.profiled_steps > 0) device.meter()->time_operations();
  prepare_device(runtime_, plan_);
  planned_bytes_ = world_.all().max(device.pool().reserved_bytes());
  learner_.emplace(runtime_.place(), TrainSettings{.job = settings.job.counting_rows(), .adamw = settings.adamw},
                   load::Blueprint(source_));
  learner_->highest_loss = guard_.highest_loss();
  check_disk_room(world_, settings, calendar_, output_,
                  {.checkpoint = checkpoint_bytes(learner_->model.parameters, source_.files),
                   .model = settings.run.saves_final_model ? model_bytes(learner_->model.parameters, source_.files,
                                                                         widest_save_dtype(settings.run))
                                                           : 0});
  learner_->model.decoder.reserve_positions(plan_.positions);
  learner_->model.load(runtime_, source_, resumed_weights().get());
  dtype_.emplace(runtime_, settings.run, source_, learner_->model.parameters);
  steps_ = make_steps();
  world_.run_and_agree([&] {
    if (output_.resumed() != nullptr) restore(*output_.resumed());
    peak_flops_ = runtime_.peak_flops() / world_.size();
  });
  world_.all().sum(std::span(&peak_flops_, 1));
  prepare_saving();
}

void Trainer::prepare_saving() {
  const RunSettings& run = settings_.run;
  checkpointer_.emplace(
      runtime_, settings_, output_, *learner_, source_.files,
      [datasets = scored_datasets()](checkpoint::ShardWriter& shard) { write_reference_scores(shard, datasets); });
  if (output_.continues_own_run()) checkpointer_->continue_from(position_.step, kept_step());
  // A save at the end, or at a stop, has no training to go on beside it.
  const bool saves_midway =
      calendar_.times_due(run.saving, position_.step) > 1 || run.save_minutes || settings_.best.load_at_end;
  if (!run.may_save_in_background() || !(saves_midway || run.save_in_background.has_value())) return;
  if (snapshot_fits(runtime_, plan_) && checkpointer_->take_snapshot_memory()) return;
  const std::string lack =
      fmt::format("host memory has no room for a snapshot of {} a rank", format_bytes(plan_.usage.snapshot));
  world_.run_and_agree([&] {
    if (run.save_in_background.has_value())
      throw InputError("save_in_background is true, but {}. Ask for more memory, or set it to auto.", lack);
  });
  log_info("saving     holds training up, because {}", lack);
}

std::unique_ptr<Steps> Trainer::make_steps() {
  if (auto* online = dynamic_cast<objectives::OnlineObjective*>(objective_.get())) {
    const Workload prompts = Workload::of(rows_.training, rows_.held_out ? &*rows_.held_out : nullptr, 1);
    return std::make_unique<OnlineSteps>(runtime_, settings_, source_, *learner_, *online, reward_model_,
                                         rows_.training.store->row(0), prompts.longest_row);
  }
  return std::make_unique<OfflineSteps>(runtime_.place(), settings_, source_, *learner_, *objective_);
}

Trial Trainer::plan(const runtime::Hardware& hardware) const {
  const parallel::World::Phase phase(world_, "planning", "plan");
  const checkpoint::Checkpoint* resumed = output_.resumed();
  Trial trial;
  world_.run_and_agree([&] {
    const Workload workload =
        Workload::of(rows_.training, rows_.held_out ? &*rows_.held_out : nullptr, order_.most_rows());
    const PlannedJob job{settings_,
                         hardware.device().compute_type(),
                         load::Blueprint(source_),
                         blueprint_of(reference_),
                         workload.with_samples(settings_.job, source_),
                         blueprint_of(reward_model_)};
    trial =
        plan_to_run(job, hardware.machine(), resumed != nullptr ? recorded_layout(*resumed, hardware.machine()) : "");
  });
  return trial;
}

void Trainer::check_best_model() {
  if (!settings_.best.in_use()) return;
  world_.run_and_agree([&] {
    best_.check_is_among(evaluation_keys(settings_.job, source_.config, rows_.held_out.value().take_all()));
    if (settings_.best.load_at_end && best_.step()) best_.find_checkpoint(settings_.run.output_dir);
  });
}

OpenedJob Trainer::opened_job(DType precision) {
  return {
      settings_,          source_, reference_, reward_model_, rows_, batch_size_, calendar_.total_steps(), precision,
      objective_settings_};
}

void Trainer::check_spares_inputs() const {
  world_.on_first_rank([&] {
    output_.check_spares(files_named_by(settings_.job));
    if (reference_) output_.check_spares(inputs_of(*reference_));
    if (reward_model_) output_.check_spares(inputs_of(*reward_model_));
  });
}

Continuation Trainer::continue_earlier_run(const OpenedJob& job) const {
  Continuation continuation;
  world_.run_and_agree([&] {
    continuation = continue_run(
        {output_.resumed(), output_.finished(), output_.earlier_recipe(), best_.out_of_patience()}, job, identity_);
  });
  return continuation;
}

std::unique_ptr<TensorSource> Trainer::resumed_weights() const {
  std::unique_ptr<TensorSource> weights;
  if (output_.resumed() != nullptr) world_.run_and_agree([&] { weights = trained_weights(*output_.resumed()); });
  return weights;
}

void Trainer::restore(const checkpoint::Checkpoint& checkpoint) {
  position_ = RunPosition::of(checkpoint);
  read_moments(checkpoint, learner_->optimizer.moments());
  learner_->optimizer.set_updates(position_.updates);
  restore_loss_scale(checkpoint, learner_->loss_scale);
  if (continuation_.keeps_reference) read_reference_scores(checkpoint, scored_datasets());
  if (!continuation_.keeps_objective) position_.unlogged = {};
  steps_->restore(checkpoint);
  guard_.restore(checkpoint);
}

}  // namespace preftune::train
