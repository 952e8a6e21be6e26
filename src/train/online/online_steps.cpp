#include "train/online/online_steps.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/timer.h"

namespace preftune::train {
namespace {

constexpr const char* kStatePrefix = "objective.";

data::Row part_of(const data::Row& group, Range samples) {
  return {.prompt = group.prompt,
          .answers = {group.answers.begin() + samples.begin, group.answers.begin() + samples.end},
          .line = group.line,
          .samples = {group.samples.begin() + samples.begin, group.samples.begin() + samples.end}};
}

// Within each, the rows keep their order: a single mini-batch is then packed, and rounds, as the scoring passes did.
std::vector<data::Batch> mini_batches(data::Batch rows, const OnlineSettings& settings, const RandomStream& random) {
  for (size_t i = 1; i < rows.size(); ++i) std::swap(rows[i], rows[random.bits(i) % (i + 1)]);
  const int64_t count = std::ssize(rows);
  std::vector<data::Batch> batches;
  for (int64_t i = 0; i < settings.updates_in_epoch(count); ++i) {
    const Range part = settings.mini_batch(count, i);
    std::ranges::sort(batches.emplace_back(rows.begin() + part.begin, rows.begin() + part.end));
  }
  return batches;
}

}  // namespace

bool scores_before_updates(const OnlineSettings& settings, const objectives::Objective& objective) {
  return objective.reading().scalars || settings.epochs > 1;
}

OnlineSteps::OnlineSteps(const runtime::Runtime& runtime, const TrainSettings& settings,
                         const load::ModelSource& source, Learner& learner, objectives::OnlineObjective& objective,
                         const std::optional<load::ModelSource>& reward_model, const data::Row& example,
                         int64_t longest_prompt)
    : place_(runtime.place()),
      settings_(settings),
      online_(settings.job.online.value()),
      learner_(learner),
      objective_(objective),
      rollouts_(runtime, settings.job, source, learner.model, reward_model, example, longest_prompt),
      watch_(settings.job),
      flops_(learner.model) {
  if (objective.needs_reference())
    log_info("reference  the model{}, as it was before step 1", source.adapter ? " with its adapter" : "");
}

// Each group becomes the fewest rows, of nearly equal numbers of samples, that fit a micro-batch and occupy the data
// ranks. The samples keep their order.
std::vector<data::Row> OnlineSteps::divided(const std::vector<data::Row>& groups, int64_t most_samples) const {
  if (!settings_.job.divides_groups(learner_.model.blueprint.config)) return groups;
  const int64_t size = online_.group;
  const int64_t fewest =
      std::min(size, std::max(ceil_div(size, most_samples), place_.layout.data / std::ssize(groups)));
  const auto fits = [&](const data::Row& row) { return row.tokens() <= place_.layout.micro_batch_tokens; };
  std::vector<data::Row> rows;
  for (const data::Row& group : groups) {
    std::vector<data::Row> parts;
    for (int64_t count = fewest; count <= size && (parts.empty() || !std::ranges::all_of(parts, fits)); ++count) {
      parts.clear();
      for (int64_t i = 0; i < count; ++i) parts.push_back(part_of(group, split(size, count, i)));
    }
    std::ranges::move(parts, std::back_inserter(rows));
  }
  return rows;
}

// The sampler's own log-probabilities round differently from a training pass's, so they are not used. And every pass of
// a round drops the same inputs. A ratio or a KL thus measures the change in the weights, and nothing else.
void OnlineSteps::score(std::vector<data::Row>& groups, const BatchRunner& runner, int64_t most_samples,
                        const BatchRunner::Dropout& dropout) const {
  std::vector<data::Row> rows = divided(groups, most_samples);
  const auto read = [&](const char* name, const objectives::Reading& reading,
                        std::vector<float> data::Sample::* logprobs) {
    const Timers::Phase phase = place_.device.phase(name);
    int64_t number = 0;
    for (std::vector<AnswerScores>& of_row : runner.read(data::batch_of(rows), reading, dropout)) {
      for (AnswerScores& scores : of_row) {
        data::Sample& sample = groups[number / online_.group].samples[number % online_.group];
        sample.*logprobs = std::move(scores.logprobs);
        if (reading.scalars) sample.old_values = std::move(scores.scalars);
        ++number;
      }
    }
  };
  if (scores_before_updates(online_, objective_)) read("old_policy", objective_.reading(), &data::Sample::old_logprobs);
  if (!objective_.needs_reference()) return;
  learner_.model.parameters.swap_with_reference();
  read("reference", {.temperature = objective_.reading().temperature}, &data::Sample::reference_logprobs);
  learner_.model.parameters.swap_with_reference();
}

// The means over the updates that were made. If none was, the metrics of the last attempt.
objectives::Metrics OnlineSteps::update(std::vector<data::Row> rows, int64_t step, double rate) {
  const RandomStream shuffle = RandomStream(settings_.job.model.seed).fork("mini-batches").fork(step);
  objectives::Metrics sums;
  objectives::Metrics last;
  int64_t tried = 0;
  int64_t made = 0;
  for (int64_t epoch = 0; epoch < online_.epochs; ++epoch) {
    for (const data::Batch& batch : mini_batches(data::batch_of(rows), online_, shuffle.fork(epoch))) {
      last = learner_.update(objective_, batch, dropout_of_step(settings_.job, step), rate);
      ++tried;
      if (!std::isfinite(last.at("grad_norm"))) continue;
      ++made;
      for (const auto& [name, value] : last) sums[name] += value;
    }
  }
  if (made == 0) return last;
  if (made < tried)
    log_warning("step {}: {} of its {} updates are skipped for their loss or gradient.", step, tried - made, tried);
  for (auto& [name, value] : sums) value /= static_cast<double>(made);
  return sums;
}

double OnlineSteps::needed_flops(const Rollout& rollout) const {
  const objectives::Reading reading = objective_.reading();
  double flops = rollout.reward_flops;
  for (const data::Row& row : rollout.rows) {
    flops += flops_.sampling(row) + static_cast<double>(online_.epochs) * flops_.training(row, reading);
    if (scores_before_updates(online_, objective_)) flops += flops_.forward(row, reading);
    if (objective_.needs_reference()) flops += flops_.forward(row, {});
  }
  return flops;
}

Steps::Outcome<StepTotals> OnlineSteps::take(const data::Batch& rows, int64_t step, double rate) {
  Rollout rollout = rollouts_.of_step(rows, step);
  const Stopwatch stopwatch;
  const int64_t most_samples = settings_.job.rows_per_micro_batch;
  score(rollout.rows, learner_.runner, most_samples, dropout_of_step(settings_.job, step));
  rollouts_.rewards().refuse_surplus();  // As late as the weights are still untouched by these rewards.
  StepTotals totals{
      .sums = objective_.judge(data::batch_of(rollout.rows)), .steps = 1, .rows = std::ssize(rows) * online_.group};
  totals.sums.merge(update(divided(rollout.rows, most_samples), step, rate));
  place_.device.backend().synchronize();
  totals.sums["training_seconds"] = stopwatch.seconds();
  totals.sums.merge(rollout.costs);

  for (const data::Row& row : rollout.rows) totals.tokens += row.tokens();
  totals.flops = needed_flops(rollout);
  for (const std::string& warning : watch_.observe(step, totals.rows, totals.sums)) log_warning("{}", warning);
  return {totals, rollouts_.answers_in(rollout, settings_.eval_samples, step, /*held_out=*/false)};
}

Steps::Outcome<objectives::Metrics> OnlineSteps::evaluate(data::Dataset& rows, int64_t step) {
  Rollout rollout = rollouts_.of_held_out(rows);
  JobSettings job = settings_.job.counting_rows();
  job.rows_per_micro_batch = job.eval_rows_per_micro_batch;
  const BatchRunner runner(place_, job, learner_.model);
  const int64_t most_samples = settings_.job.eval_rows_per_micro_batch;
  score(rollout.rows, runner, most_samples, std::nullopt);

  const std::map<std::string, double> state = objective_.state();
  objectives::Metrics metrics = as_evaluation(objective_.judge(data::batch_of(rollout.rows)));
  objective_.restore(state);
  std::vector<data::Row> parts = divided(rollout.rows, most_samples);
  metrics.merge(runner.evaluate(objective_, data::batch_of(parts)));
  return {metrics, rollouts_.answers_in(rollout, settings_.eval_samples, step, /*held_out=*/true)};
}

Notes OnlineSteps::notes() const {
  Notes notes;
  for (const auto& [name, value] : objective_.state()) notes[kStatePrefix + name] = fmt::format("{}", value);
  return notes;
}

void OnlineSteps::restore(const checkpoint::Checkpoint& checkpoint) {
  std::map<std::string, double> state = objective_.state();
  for (auto& [name, value] : state) {
    if (const std::string kept = optional_note(checkpoint, kStatePrefix + name); !kept.empty()) value = std::stod(kept);
  }
  objective_.restore(state);
}

}  // namespace preftune::train
