#include "train/trainer.h"

#include <utility>

#include "base/error.h"
#include "base/timer.h"
#include "output/saving.h"
#include "train/reward_error.h"

namespace preftune::train {
namespace {

optim::Schedule schedule_of(const job::ScheduleSettings& settings, const job::Intervals& intervals) {
  optim::Schedule schedule{.kind = settings.kind,
                           .peak_rate = settings.learning_rate,
                           .warmup_steps = intervals.steps_in(settings.warmup_steps),
                           .total_steps = intervals.total_steps(),
                           .last_rate = settings.last_learning_rate,
                           .wsd = {intervals.steps_in(settings.decay_steps), {}, settings.warmup, settings.decay}};
  if (settings.stable_steps) schedule.wsd.stable_steps = intervals.steps_in(*settings.stable_steps);
  return schedule;
}

}  // namespace

Trainer::Trainer(const parallel::World& world, const job::TrainSettings& settings, Run& run, Learner& learner,
                 Steps& steps, const RunServices& services)
    : world_(world),
      settings_(settings),
      run_(run),
      learner_(learner),
      steps_(steps),
      services_(services),
      schedule_(schedule_of(settings.schedule, run.intervals)),
      guard_(settings.run, run.intervals.total_steps(), run.state.skipped) {
  learner.highest_loss = guard_.highest_loss();
}

void Trainer::train() {
  try {
    loop();
    steps_.finish();
  } catch (const RewardError& failure) {
    fail_for_reward(failure.what());
  } catch (const parallel::SharedFailure&) {
    services_.checkpointer.finish_quietly();
    throw;
  }
  finish();
}

void Trainer::loop() {
  output::TrainState& state = run_.state;
  const job::Intervals& intervals = run_.intervals;
  if (settings_.eval_on_start && state.step == 0) {
    evaluate();
  } else if (std::exchange(state.unevaluated, false) && run_.rows.held_out) {
    evaluate();
    save();
  }
  for (Progress progress("step", intervals.total_steps(), state.step); !is_finished();) {
    const StepResult result = take_step();
    const bool gives_up = !guard_.verdict().empty();
    const bool logs = intervals.is_due(settings_.run.logging, state.step) || gives_up;
    log_step(progress, result, logs);
    services_.checkpointer.after_step(guard_.is_sound());
    state.unevaluated = intervals.is_due(settings_.evaluation, state.step);
    if (gives_up) give_up(guard_.verdict());
    if (state.unevaluated) {
      // A stop leaves the evaluation to the next job, unless it may end the run.
      if (!settings_.best.patience) stop_if_asked();
      evaluate();
    }
    if (is_finished() && !logs) log_step(progress, result, true);
    stop_if_asked();
    const bool is_last = is_finished() && settings_.run.saving.unit != job::Interval::Unit::kNever;
    if (is_last || run_.kept_step() == state.step || intervals.is_due(settings_.run.saving, state.step) ||
        (!is_finished() && services_.checkpointer.clock_is_due())) {
      save();
    }
  }
}

StepResult Trainer::take_step() {
  output::TrainState& state = run_.state;
  services_.profiler.before_step();
  const Stopwatch stopwatch;
  const int64_t step = state.step + 1;
  const parallel::World::Phase phase(world_, fmt::format("step {}", step), "step");
  data::Dataset rows = run_.rows.training.take(run_.order.batch(step));
  const data::Batch batch = data::batch_of(rows.rows);
  StepResult result = steps_.take(batch, step, schedule_.rate_at(step));
  state.step = step;
  state.failed_evaluation = false;
  for (const std::string& warning : result.warnings) log_warning("{}", warning);
  guard_.observe(step, result.update, batch, run_.rows.training.origin);
  learner_.device.backend().synchronize();

  result.totals.seconds = stopwatch.seconds();
  services_.profiler.after_step(result.totals);
  state.updates = learner_.optimizer.updates();
  state.tokens += result.totals.tokens;
  state.unlogged.add(result.totals);
  return result;
}

void Trainer::log_step(Progress& progress, const StepResult& result, bool is_due) {
  const Timers::Phase phase = learner_.device.phase("logging");
  output::TrainState& state = run_.state;
  services_.reporter.show_progress(progress, state.step, run_.intervals.total_steps(),
                                   is_due ? state.unlogged : result.totals, is_due);
  if (!is_due) return;
  objectives::Metrics latest{{"grad_norm", result.update.grad_norm},
                             {"learning_rate", schedule_.rate_at(state.step)},
                             {"epoch", run_.intervals.epoch_at(state.step)},
                             {"num_tokens", static_cast<double>(state.tokens)}};
  if (learner_.loss_scale.dynamic) latest["loss_scale"] = learner_.loss_scale.value;
  services_.reporter.log_training(state.step, std::exchange(state.unlogged, {}), std::move(latest), result.samples);
}

void Trainer::evaluate() {
  output::TrainState& state = run_.state;
  const parallel::World::Phase phase(world_, fmt::format("evaluating at step {}", state.step), "evaluation");
  state.unevaluated = true;  // For the checkpoint that is saved if a reward fails.
  data::Dataset rows = run_.rows.held_out.value().take_all();
  const Evaluation evaluation = steps_.evaluate(data::batch_of(rows.rows));
  state.unevaluated = false;
  state.failed_evaluation = evaluation.has_diverged;
  // The model before the first step has no checkpoint to go back to.
  if (state.step > 0) run_.best.observe(state.step, evaluation.metrics, run_.folder->checkpoint(state.step));
  services_.reporter.log_evaluation(state.step, evaluation.metrics, evaluation.samples);
}

void Trainer::save(bool to_resume) {
  const Timers::Phase phase = learner_.device.phase("saving");
  output::TrainState& state = run_.state;
  const optim::LossScale& scale = learner_.loss_scale;
  state.loss_scale.reset();
  if (scale.dynamic) state.loss_scale = {scale.value, scale.clean_updates};
  state.skipped = guard_.state();
  state.best = run_.best.state();
  state.objective = steps_.state();
  services_.checkpointer.save(state, run_.kept_step(), to_resume);
}

// Returns when this step's checkpoint is on the disk.
void Trainer::save_and_wait() {
  if (!services_.checkpointer.can_resume_at(run_.state.step)) save(/*to_resume=*/true);
  const Timers::Phase phase = learner_.device.phase("saving");
  services_.checkpointer.finish_job(is_sound());
}

void Trainer::stop_if_asked() {
  if (is_finished()) return;
  const std::optional<Stop> stop = services_.stop_requests.check(services_.checkpointer.seconds_to_save());
  if (!stop) return;
  save_and_wait();
  stop->leave();
}

void Trainer::give_up(std::string message) {
  if (run_.state.updates > 0) {
    save_and_wait();
    message += fmt::format("\n  {} has the weights and the optimizer as they were before these steps.",
                           run_.folder->checkpoint(run_.state.step).string());
  }
  world_.run_and_agree([&] { throw Error("{}", message); });
}

void Trainer::fail_for_reward(const std::string& fault) {
  // A checkpoint of step 0 is not worth the loss of the run that this one replaces.
  const bool is_kept = run_.state.step > 0 || !run_.folder->is_replacing();
  if (is_kept) save_and_wait();
  // A scheduler's SIGTERM reaches the reward program too.
  if (const std::optional<Stop> stop = services_.stop_requests.check(0); stop && stop->is_cancellation()) stop->leave();
  world_.run_and_agree([&] {
    if (!is_kept) throw InputError("{}\n  Fix that, and start again.", fault);
    throw InputError("{}\n  The run is kept in {}. Fix that, and go on with --resume_from_checkpoint auto.", fault,
                     run_.folder->checkpoint(run_.state.step).string());
  });
}

void Trainer::finish() {
  const output::TrainState& state = run_.state;
  services_.checkpointer.spare_replaced_run();
  {
    const Timers::Phase phase = learner_.device.phase("saving");
    services_.checkpointer.finish_job(is_sound());
  }
  // An earlier best model has been evaluated, so it does not matter whether the last weights have diverged.
  const bool goes_back = run_.kept_step().value_or(state.step) != state.step;
  if (!goes_back && !guard_.is_sound()) give_up(guard_.verdict_at_end());
  if (!goes_back && state.failed_evaluation) {
    world_.run_and_agree([&] {
      throw Error(
          "the eval loss after the last step, {}, is not finite, so no model is written. Resume from an "
          "earlier checkpoint with a lower learning_rate.",
          state.step);
    });
  }
  if (state.step < run_.intervals.total_steps())
    log_info("stopping early, at step {}. The best was {}.", state.step, run_.best.describe());
  const parallel::World::Phase phase(world_, "exporting the model", "export");
  if (goes_back) {
    log_info("loading the best model: {}", run_.best.describe());
    std::unique_ptr<TensorSource> weights;
    world_.run_and_agree([&] {
      weights = output::trained_weights(checkpoint::Checkpoint(run_.best.find_checkpoint(settings_.run.output_dir)));
    });
    learner_.model.load_trained(world_, *weights);
  }
  const int64_t written = run_.kept_step().value_or(state.step);
  services_.final_model.write(*run_.folder, state.step, {written, services_.reporter.results_at(written)});
  world_.on_first_rank([&] { run_.folder->tidy(); });
}

}  // namespace preftune::train
