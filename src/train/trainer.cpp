#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/timer.h"
#include "base/words.h"
#include "hub/commits.h"
#include "merge/merge.h"
#include "rl/reward_command.h"
#include "train/reference.h"
#include "train/saving.h"

namespace preftune::train {
namespace {

constexpr int kStoppedOnRequest = 75;

[[noreturn]] void leave(const Stop& stop) {
  parallel::World::stop(stop.reason + ". To go on, run it again with --resume_from_checkpoint auto.", stop.status);
}

std::string as_comments(const std::string& text) {
  std::string comments;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) comments += "# " + line + "\n";
  return comments;
}

}  // namespace

void Trainer::run(const std::string& recipe) {
  if (continuation_.is_done) {
    world_.on_first_rank([&] { output_.tidy(); });
    log_info("done: {} holds this run's result already", settings_.run.output_dir.string());
    return;
  }
  announce();
  output_.open(as_comments(continuation_.history) + recipe);
  reporter_.emplace(runtime_, settings_.run, output_, position_, peak_flops_, planned_bytes_);
  profiler_.emplace(runtime_, settings_.run, output_, peak_flops_);
  stop_requests_.emplace(world_, settings_.run);
  try {
    train_to_the_end();
  } catch (const parallel::SharedFailure& end) {
    profiler_->conclude(end.is_error() ? Profiler::End::kFailed : Profiler::End::kStopped);
    // A job that is stopped in order to be started again goes on with the replacement then.
    if (end.status != kStoppedOnRequest) world_.on_first_rank([&] { output_.abandon(); });
    throw;
  }
  profiler_->conclude(Profiler::End::kFinished);
  if (settings_.run.saves_final_model) {
    log_info("done: the tuned {} is in {}", source_.adapter ? "adapter" : "model", settings_.run.output_dir.string());
  } else {
    log_info("done: {} has no final model, since save_final_model is false", settings_.run.output_dir.string());
  }
}

void Trainer::announce() const {
  runtime_.announce();
  log_info("memory     {} of {} reserved on each rank", format_bytes(runtime_.device().pool().reserved_bytes()),
           format_bytes(runtime_.machine().memory));
  const JobSettings& job = settings_.job;
  const std::string step = job.packing ? "up to " + counted(batch_size_ * job.data.limits.row, "token")
                                       : counted(batch_size_, job.online ? "sample" : "row");
  log_info("training   {}: {} of {} (to epoch {:.3g}), into {}", settings_.job.objective.name,
           counted(calendar_.total_steps(), "step"), step, calendar_.epoch_at(calendar_.total_steps()),
           settings_.run.output_dir.string());
  if (settings_.job.router_aux_loss_coef > 0 && !source_.config.has_experts()) {
    log_warning("router_aux_loss_coef has no effect, because the model has no experts.");
  }
  if (output_.resumed() == nullptr) return;
  log_info("resuming   {}", output_.resumed()->folder().string());
  const std::string libraries = optional_note(*output_.resumed(), kLibrariesNote);
  if (!libraries.empty() && libraries != runtime_.machine().libraries) {
    log_info("           it was computed with {}, so the results from here agree only to rounding", libraries);
  }
}

void Trainer::train_to_the_end() {
  if (precomputes_reference()) prepare_reference();
  try {
    train();
    steps_->finish();
  } catch (const rl::RewardError& failure) {
    // Before its first step a run has nothing that is worth the place of the run that it replaces.
    const bool is_kept = position_.step > 0 || !output_.is_replacing();
    if (is_kept) keep_state();
    // A scheduler's SIGTERM reaches the reward program too.
    if (const std::optional<Stop> stop = stop_requests_->check(0); stop && stop->is_cancellation()) leave(*stop);
    world_.run_and_agree([&] {
      if (!is_kept) throw InputError("{}\n  Mend the reward, and start again.", failure.what());
      throw InputError("{}\n  The run is kept in {}. Mend the reward, and go on with --resume_from_checkpoint auto.",
                       failure.what(), output_.checkpoint(position_.step).string());
    });
  } catch (const parallel::SharedFailure&) {
    checkpointer_->finish_quietly();
    throw;
  }
  finish();
}

void Trainer::train() {
  if (settings_.eval_on_start && position_.step == 0) {
    evaluate();
  } else if (std::exchange(position_.unevaluated, false) && rows_.held_out) {
    evaluate();
    save();
  }
  for (Progress progress("step", calendar_.total_steps(), position_.step); !is_finished();) {
    take_step();
    const int64_t step = position_.step;
    const bool gives_up = !guard_.verdict().empty();
    const bool logs = calendar_.is_due(settings_.run.logging, step) || gives_up;
    report(progress, logs);
    checkpointer_->after_step(guard_.is_sound());
    position_.unevaluated = calendar_.is_due(settings_.evaluation, step);
    if (gives_up) give_up(guard_.verdict());
    if (position_.unevaluated) {
      // A stop leaves the evaluation to the next job, unless it may end the run.
      if (!settings_.best.patience) stop_if_asked();
      evaluate();
    }
    if (is_finished() && !logs) report(progress, true);
    stop_if_asked();
    const bool is_kept = (is_finished() && settings_.run.saving.unit != Interval::Unit::kNever) || kept_step() == step;
    if (is_kept || calendar_.is_due(settings_.run.saving, step) || (!is_finished() && checkpointer_->clock_is_due()))
      save();
  }
}

// Returns when this step's checkpoint is on the disk.
void Trainer::keep_state() {
  if (!checkpointer_->has_saved(position_.step)) save();
  const Timers::Phase phase = runtime_.device().phase("saving");
  checkpointer_->finish_job(is_sound());
}

void Trainer::stop_if_asked() {
  if (is_finished()) return;
  const std::optional<Stop> stop = stop_requests_->check(checkpointer_->seconds_to_save());
  if (!stop) return;
  keep_state();
  leave(*stop);
}

void Trainer::give_up(std::string message) {
  if (position_.updates > 0) {
    keep_state();
    message += fmt::format("\n  {} has the weights and the optimiser as they were before these steps.",
                           output_.checkpoint(position_.step).string());
  }
  world_.run_and_agree([&] { throw Error("{}", message); });
}

void Trainer::finish() {
  checkpointer_->spare_replaced_run();
  {
    const Timers::Phase phase = runtime_.device().phase("saving");
    checkpointer_->finish_job(is_sound());
  }
  // The best model has been evaluated, whereas the last update may be the reason why no step has succeeded since.
  if (!(settings_.best.load_at_end && best_.step() && best_.step() != position_.step)) {
    if (!guard_.is_sound()) give_up(guard_.verdict_at_end());
    if (position_.failed_evaluation) {
      world_.run_and_agree([&] {
        throw Error(
            "the held-out loss after the last step, {}, is not finite, so no model is written. Resume from an "
            "earlier checkpoint with a lower learning_rate.",
            position_.step);
      });
    }
  }
  if (position_.step < calendar_.total_steps()) {
    log_info("stopping early, at step {}. The best was {}.", position_.step, best_.describe());
  }
  const parallel::World::Phase phase(world_, "exporting the model", "export");
  if (const std::optional<int64_t> step = best_.step(); settings_.best.load_at_end && step && step != position_.step) {
    log_info("loading the best model: {}", best_.describe());
    std::unique_ptr<TensorSource> weights;
    world_.run_and_agree(
        [&] { weights = trained_weights(checkpoint::Checkpoint(best_.find_checkpoint(settings_.run.output_dir))); });
    learner_->model.load_trained(world_, *weights);
  }
  write_result();
  world_.on_first_rank([&] { output_.tidy(); });
}

void Trainer::write_result() {
  const hf::ModelRecord record{.identity = identity_, .step = position_.step, .ends_run = true};
  const std::filesystem::path& folder = settings_.run.output_dir;
  world_.on_first_rank([&] { output_.prepare_to_publish(); });
  if (!settings_.run.saves_final_model) {
    // The record alone says that the run has ended. A model from before the run was lengthened is not its result.
    world_.on_first_rank([&] {
      hf::ModelInFolder earlier = hf::find_model_files(folder);
      if (std::ranges::count(earlier.foreign, hf::kModelRecordFile) > 0) io::set_aside(folder / hf::kModelRecordFile);
      if (earlier.ours.size() > 1) hf::set_model_aside(folder, earlier.ours);
      write_file(folder / hf::kModelRecordFile, record.text());
    });
    return;
  }
  const DType dtype = dtype_->now();
  export_model(runtime_, learner_->model.parameters, folder, source_, dtype, record);
  dtype_->announce(dtype);
}

std::vector<data::StoredRows*> Trainer::scored_datasets() {
  return precomputes_reference() ? rows_.all() : std::vector<data::StoredRows*>{};
}

void Trainer::prepare_reference() {
  const Stopwatch stopwatch;
  // The rest of this epoch and all of the next hold every row that the run will visit.
  const int64_t last =
      std::min(calendar_.total_steps(), round_up(position_.step, order_.steps_per_epoch()) + order_.steps_per_epoch());
  std::vector<StoredBatch> batches;
  for (int64_t step = position_.step + 1; step <= last; ++step)
    batches.push_back({&rows_.training, order_.batch(step)});
  if (rows_.held_out) std::ranges::move(in_batches(*rows_.held_out, batch_size_), std::back_inserter(batches));

  Notes identity = identity_.entries;
  std::erase_if(identity, [](const auto& entry) { return !decides_reference(entry.first); });
  const ReferenceProgress kept(world_, output_.reference_scores(), identity, scored_datasets());
  // A requeued job that has no checkpoint yet still has overwrite_output_dir, and must not score from the start each
  // time.
  if (!settings_.run.resume_from_checkpoint.empty() || settings_.run.overwrite_output_dir) kept.restore();
  batches = unscored(std::move(batches));
  if (batches.empty()) return;

  // A resumed model becomes its starting self for a while, so that there is never a second one.
  const std::unique_ptr<TensorSource> resumed = reference_ ? nullptr : resumed_weights();
  if (resumed) learner_->model.load_trained(world_, *source_.weights);
  score_reference(runtime_, settings_.job, reference_, learner_->model, batches, [&](int64_t done) {
    const std::optional<Stop> stop = stop_requests_->check(/*seconds_to_save=*/0);
    if (stop || calendar_.is_due(settings_.run.saving, done) || checkpointer_->clock_is_due()) kept.save();
    if (stop) leave(*stop);
  });
  if (resumed) learner_->model.load_trained(world_, *resumed);
  reporter_->add_reference_seconds(stopwatch.seconds());
}

void Trainer::take_step() {
  profiler_->before_step();
  const Stopwatch stopwatch;
  const int64_t step = position_.step + 1;
  const parallel::World::Phase phase(world_, fmt::format("step {}", step), "step");
  data::Dataset rows = rows_.training.take(order_.batch(step));
  const data::Batch batch = data::batch_of(rows.rows);
  last_step_ = steps_->take(batch, step, schedule_.rate_at(step));
  position_.step = step;
  position_.failed_evaluation = false;
  StepTotals& totals = last_step_.figures;
  guard_.observe(step, totals.sums, batch, rows_.training.origin);
  runtime_.device().backend().synchronize();

  totals.seconds = stopwatch.seconds();
  profiler_->after_step(totals);
  position_.updates = learner_->optimizer.updates();
  position_.tokens += totals.tokens;
  position_.unlogged.add(totals);
}

void Trainer::report(Progress& progress, bool due) {
  const Timers::Phase phase = runtime_.device().phase("logging");
  const int64_t step = position_.step;
  reporter_->show_progress(progress, step, calendar_.total_steps(), due ? position_.unlogged : last_step_.figures, due);
  if (!due) return;
  objectives::Metrics latest{{"grad_norm", last_step_.figures.sums["grad_norm"]},
                             {"learning_rate", schedule_.rate_at(step)},
                             {"epoch", calendar_.epoch_at(step)},
                             {"num_tokens", static_cast<double>(position_.tokens)}};
  if (learner_->loss_scale.dynamic) latest["loss_scale"] = learner_->loss_scale.value;
  reporter_->log_training(step, std::exchange(position_.unlogged, {}), std::move(latest), last_step_.answers);
}

void Trainer::evaluate() {
  const parallel::World::Phase phase(world_, fmt::format("evaluating at step {}", position_.step), "evaluation");
  position_.unevaluated = true;
  data::Dataset rows = rows_.held_out.value().take_all();
  const Steps::Outcome<objectives::Metrics> outcome = steps_->evaluate(rows, position_.step);
  position_.unevaluated = false;
  const auto loss = outcome.figures.find("eval_loss");
  position_.failed_evaluation = loss != outcome.figures.end() && !std::isfinite(loss->second);
  log_info("held out at step {}: {}", position_.step, headline(outcome.figures, "eval_"));
  // The model before the first step has no checkpoint to go back to.
  if (position_.step > 0) best_.observe(position_.step, outcome.figures, output_.checkpoint(position_.step));
  reporter_->log(position_.step, outcome.figures, outcome.answers);
}

void Trainer::save() {
  const Timers::Phase phase = runtime_.device().phase("saving");
  checkpoint::CheckpointState state{.step = position_.step, .save_dtype = dtype_->now(), .notes = identity_.notes()};
  state.notes[kStartedNote] = std::to_string(started_);
  state.notes[kRunNote] = run_id_;
  state.notes.merge(position_.notes());
  state.notes[merge::kDtypeOriginNote] = dtype_->origin();
  if (!continuation_.history.empty()) state.notes[kHistoryNote] = continuation_.history;
  state.notes.merge(base_notes(source_, learner_->model.parameters));
  state.notes.merge(layout_notes(runtime_.machine(), runtime_.layout()));
  state.notes.merge(loss_scale_notes(learner_->loss_scale));
  state.notes.merge(best_.notes());
  state.notes.merge(guard_.notes());
  state.notes.merge(steps_->notes());
  if (const std::string commits = hub::hub_commits().note(); !commits.empty())
    state.notes[hub::kHubCommitsNote] = commits;
  checkpointer_->save(std::move(state), kept_step());
}

}  // namespace preftune::train
