#include "train/trainer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/timer.h"
#include "text/template_clock.h"
#include "train/load_dataset.h"
#include "train/reference.h"
#include "train/saving.h"
#include "train/stop_request.h"

namespace preftune {
namespace {

constexpr const char* kFirstMoment = "first_moment";
constexpr const char* kSecondMoment = "second_moment";
constexpr int kMostSkippedInARow = 5;
constexpr const char* kHowToGoOn = "on request. To go on, run it again with --resume_from_checkpoint auto.";

Dataset load_rows(const World& world, const TrainSettings& settings, ModelSource& source, Part part) {
  Dataset dataset = load_dataset(world, source, settings.job.data, part);
  source.make_room_for(dataset);
  return dataset;
}

// Also makes it the time that chat templates see.
int64_t agree_on_start_time(const World& world, const Checkpoint* resumed) {
  int64_t started = 0;
  world.together([&] { started = resumed != nullptr ? start_time_of(*resumed) : std::time(nullptr); });
  started = world.all().max(started);
  pin_template_time(started);
  return started;
}

std::optional<Dataset> load_held_out(const World& world, const TrainSettings& settings, ModelSource& source) {
  if (settings.evaluation.unit == Interval::Unit::kNever && !settings.eval_on_start) return std::nullopt;
  return load_rows(world, settings, source, Part::kHeldOut);
}

std::string lines_of(const Batch& batch) {
  constexpr size_t kMostShown = 32;
  std::string lines;
  for (size_t i = 0; i < batch.size() && i < kMostShown; ++i)
    lines += fmt::format("{}{}", i == 0 ? "" : ", ", batch[i]->line);
  return lines + (batch.size() > kMostShown ? ", ..." : "");
}

}  // namespace

Trainer::Trainer(const World& world, const TrainSettings& settings)
    : world_(world),
      settings_(settings),
      runtime_(world, settings.job.runtime),
      source_(open_model(world, settings.job.model)),
      output_(world, settings),
      started_(agree_on_start_time(world, output_.resumed())),
      train_rows_(load_rows(world, settings, source_, Part::kTraining)),
      eval_rows_(load_held_out(world, settings, source_)),
      reference_(open_reference(world, settings.job, source_)),
      identity_(identify()),
      order_(train_rows_.rows, identity_.global_batch_size,
             settings.shuffle ? std::optional(settings.job.model.seed) : std::nullopt),
      calendar_(settings, order_.steps_per_epoch()),
      schedule_{settings.schedule, settings.learning_rate, calendar_.steps_in(settings.warmup_steps),
                calendar_.total_steps()},
      objective_(make_objective(settings.job.objective)),
      model_(runtime_, source_, resumed_weights().get()),
      gradient_sum_(model_.parameters, runtime_.mesh(), runtime_.device()),
      runner_(runtime_, settings.job, source_.config),
      log_(settings.output_dir) {
  world.together([&] {
    optimizer_.emplace(model_.parameters, runtime_.device(), settings.adamw);
    if (output_.resumed() != nullptr) restore(*output_.resumed());
    peak_flops_ = runtime_.device().backend().peak_flops(runtime_.device().compute_type());
  });
  world.all().sum(std::span(&peak_flops_, 1));
}

RunIdentity Trainer::identify() const {
  RunIdentity identity;
  world_.together([&] {
    const Checkpoint* resumed = output_.resumed();
    const int64_t by_ranks = settings_.job.rows_per_micro_batch * settings_.gradient_accumulation_steps * world_.size();
    identity = {
        .objective = settings_.job.objective.name,
        .dataset = train_rows_.fingerprint(),
        .global_batch_size = settings_.global_batch_size.value_or(resumed ? global_batch_size_of(*resumed) : by_ranks),
        .row_order = settings_.shuffle ? fmt::format("shuffle with seed {}", settings_.job.model.seed) : "no shuffle",
    };
    identity.adapter = source_.adapter ? describe(*source_.adapter) : "";
    identity.base_model = fingerprint(source_);
    identity.reference_model = reference_ ? fingerprint(*reference_) : "";
    if (resumed != nullptr) identity.check_continues(*resumed);
  });
  return identity;
}

std::unique_ptr<TensorSource> Trainer::resumed_weights() const {
  std::unique_ptr<TensorSource> weights;
  if (output_.resumed() != nullptr) world_.together([&] { weights = output_.resumed()->section(kWeightsSection); });
  return weights;
}

void Trainer::restore(const Checkpoint& checkpoint) {
  position_ = RunPosition::of(checkpoint);
  if (position_.step > calendar_.total_steps()) {
    throw InputError("{} is at step {}, past this run's end at step {}. Raise max_steps or num_train_epochs.",
                     checkpoint.folder().string(), position_.step, calendar_.total_steps());
  }
  model_.parameters.load(optimizer_->first_moment(), *checkpoint.section(kFirstMoment));
  model_.parameters.load(optimizer_->second_moment(), *checkpoint.section(kSecondMoment));
  optimizer_->set_updates(position_.updates);
  read_reference_scores(checkpoint, scored_datasets());
}

void Trainer::run(const std::string& recipe) {
  runtime_.announce();
  log_info("training   {}: {} steps of {} rows ({:.3g} epochs), into {}", identity_.objective,
           format_count(calendar_.total_steps()), identity_.global_batch_size,
           calendar_.epoch_at(calendar_.total_steps()), settings_.output_dir.string());
  if (settings_.job.router_aux_loss_coef > 0 && source_.config.experts.count == 0) {
    log_warning("router_aux_loss_coef has no effect, because the model has no experts.");
  }
  if (output_.resumed() != nullptr) log_info("resuming   {}", output_.resumed()->folder().string());
  output_.open(recipe);
  world_.on_first_rank([&] { log_.start_after(position_.step); });

  if (objective_->needs_reference()) prepare_reference();
  if (settings_.eval_on_start && position_.step == 0) evaluate();
  {
    Progress progress("step", calendar_.total_steps(), position_.step);
    while (position_.step < calendar_.total_steps()) {
      take_step();
      report(progress);
      if (calendar_.is_due(settings_.evaluation, position_.step)) evaluate();
      const bool stopping = stop_requested(world_) && position_.step < calendar_.total_steps();
      if (stopping || calendar_.is_due(settings_.saving, position_.step)) save();
      if (stopping) World::stop(kHowToGoOn);
    }
  }
  export_model(runtime_, model_.parameters, settings_.output_dir, source_.files, save_dtype());
  world_.on_first_rank([&] { std::filesystem::remove_all(output_.reference_scores()); });
  log_info("done: the tuned {} is in {}", source_.adapter ? "adapter" : "model", settings_.output_dir.string());
}

std::vector<Dataset*> Trainer::scored_datasets() {
  if (!objective_->needs_reference()) return {};
  if (!eval_rows_) return {&train_rows_};
  return {&train_rows_, &*eval_rows_};
}

void Trainer::prepare_reference() {
  const Stopwatch stopwatch;
  // The rest of this epoch and all of the next hold every row that the run will visit.
  const int64_t last =
      std::min(calendar_.total_steps(), round_up(position_.step, order_.steps_per_epoch()) + order_.steps_per_epoch());
  std::vector<Batch> batches;
  for (int64_t step = position_.step + 1; step <= last; ++step) batches.push_back(order_.batch(step));
  if (eval_rows_) std::ranges::move(in_batches(*eval_rows_, identity_.global_batch_size), std::back_inserter(batches));

  Notes identity = identity_.notes();
  identity["lora_model_dir"] = settings_.job.model.lora.model_dir;
  const ReferenceProgress kept(world_, output_.reference_scores(), identity, scored_datasets());
  if (!settings_.resume_from_checkpoint.empty()) kept.restore();
  batches = unscored(std::move(batches));
  if (batches.empty()) return;

  // A resumed model becomes its starting self for a while, so that there is never a second one.
  const std::unique_ptr<TensorSource> resumed = reference_ ? nullptr : resumed_weights();
  if (resumed) world_.together([&] { model_.parameters.load_trained(*source_.weights); });
  score_reference(runtime_, settings_.job, reference_, model_, batches, [&](int64_t done) {
    const bool stopping = stop_requested(world_);
    if (stopping || calendar_.is_due(settings_.saving, done)) kept.save();
    if (stopping) World::stop(kHowToGoOn);
  });
  if (resumed) world_.together([&] { model_.parameters.load_trained(*resumed); });
  unlogged_reference_seconds_ = stopwatch.seconds();
}

void Trainer::take_step() {
  const Stopwatch stopwatch;
  const Batch batch = order_.batch(++position_.step);
  last_step_ = {.sums = runner_.train(model_.decoder, *objective_, batch, position_.step, gradient_sum_),
                .steps = 1,
                .rows = std::ssize(batch)};
  if (optimizer_->update(schedule_.rate_at(position_.step), last_step_.sums["grad_norm"])) {
    skipped_in_a_row_ = 0;
  } else {
    log_warning("step {} is skipped: its gradient is not finite. Its rows are at lines {} of {}.", position_.step,
                lines_of(batch), train_rows_.origin);
    ++skipped_in_a_row_;
    world_.together([&] {
      // A short run must not end as a success with nothing learnt.
      if (skipped_in_a_row_ < std::min<int64_t>(kMostSkippedInARow, calendar_.total_steps())) return;
      throw Error("the gradient was not finite in {} steps in a row. Check the weights, or lower learning_rate.",
                  skipped_in_a_row_);
    });
  }
  runtime_.device().backend().synchronize();

  for (const Row* row : batch) {
    last_step_.tokens += row->tokens();
    last_step_.flops += training_flops(source_.config, *row, objective_->reading().scored == Scored::kPromptsAndAnswers,
                                       source_.adapter.has_value());
  }
  last_step_.seconds = stopwatch.seconds();
  position_.updates = optimizer_->updates();
  position_.tokens += last_step_.tokens;
  position_.unlogged.add(last_step_);
}

void Trainer::report(Progress& progress) {
  const bool due = calendar_.is_due(settings_.logging, position_.step);
  Metrics metrics = (due ? position_.unlogged : last_step_).summary(peak_flops_);
  progress.update(position_.step,
                  fmt::format("{}/{}  loss {:.4f}  accuracy {:.2f}  {} tokens/s", position_.step,
                              calendar_.total_steps(), metrics["loss"], metrics["rewards/accuracies"],
                              format_count(std::llround(metrics["tokens_per_second"]))),
                  due);
  if (!due) return;
  metrics["grad_norm"] = last_step_.sums["grad_norm"];
  metrics["learning_rate"] = schedule_.rate_at(position_.step);
  metrics["epoch"] = calendar_.epoch_at(position_.step);
  metrics["num_tokens"] = static_cast<double>(position_.tokens);
  metrics["peak_memory_bytes"] = static_cast<double>(world_.all().max(runtime_.device().pool().peak_bytes()));
  if (const auto seconds = std::exchange(unlogged_reference_seconds_, {})) metrics["reference_seconds"] = *seconds;
  if (world_.is_first()) log_.append(position_.step, metrics);
  position_.unlogged = {};
}

void Trainer::evaluate() {
  Metrics metrics = runner_.evaluate(model_.decoder, *objective_, all_rows(*eval_rows_));
  log_info("held out at step {}: loss {:.4f}  accuracy {:.3f}", position_.step, metrics["eval_loss"],
           metrics["eval_rewards/accuracies"]);
  if (world_.is_first()) log_.append(position_.step, metrics);
}

void Trainer::save() {
  CheckpointState state{
      .step = position_.step, .save_dtype = save_dtype(), .model_files = source_.files, .notes = identity_.notes()};
  state.notes[kStartedNote] = std::to_string(started_);
  state.notes.merge(position_.notes());
  state.notes.merge(base_notes(source_, model_.parameters));
  const Stopwatch stopwatch;
  save_checkpoint(world_, output_.checkpoint(position_.step), state, [&](ShardWriter& shard) {
    write_flat_array(shard, kWeightsSection, model_.parameters.master(), model_.parameters, runtime_);
    write_flat_array(shard, kFirstMoment, optimizer_->first_moment(), model_.parameters, runtime_);
    write_flat_array(shard, kSecondMoment, optimizer_->second_moment(), model_.parameters, runtime_);
    if (world_.is_first()) write_reference_scores(shard, scored_datasets());
  });
  log_info("saved {} in {:.1f} s", output_.checkpoint(position_.step).string(), stopwatch.seconds());
}

}  // namespace preftune
