#include "rl/online_steps.h"

#include <algorithm>
#include <cmath>

#include "base/timer.h"
#include "rl/sample_metrics.h"
#include "rl/sample_shares.h"

namespace preftune::rl {
namespace {

data::Example part_of(const data::Example& group, Range samples) {
  return {.prompt = group.prompt,
          .completions = {group.completions.begin() + samples.begin, group.completions.begin() + samples.end},
          .line = group.line};
}

// Within each, the rows keep their order: a single mini-batch is then packed, and rounds, as the scoring passes did.
std::vector<data::Batch> mini_batches(data::Batch rows, const job::UpdateSettings& settings,
                                      const RandomStream& random) {
  for (size_t i = 1; i < rows.size(); ++i) std::swap(rows[i], rows[random.bits(i) % (i + 1)]);
  const int64_t count = std::ssize(rows);
  std::vector<data::Batch> batches;
  for (int64_t i = 0; i < settings.updates_in_epoch(count); ++i) {
    const Range part = settings.mini_batch(count, i);
    std::ranges::sort(batches.emplace_back(rows.begin() + part.begin, rows.begin() + part.end));
  }
  return batches;
}

train::UpdateResult mean_of(const std::vector<train::UpdateResult>& updates) {
  train::UpdateResult mean;
  for (const train::UpdateResult& update : updates) {
    for (const auto& [name, value] : update.metrics) mean.metrics[name] += value;
    mean.loss += update.loss;
    mean.grad_norm += update.grad_norm;
  }
  const auto count = static_cast<double>(updates.size());
  for (auto& [name, value] : mean.metrics) value /= count;
  mean.loss /= count;
  mean.grad_norm /= count;
  return mean;
}

}  // namespace

OnlineStepSettings OnlineStepSettings::of(const job::JobSettings& settings) {
  return {settings.online.value().updates, settings.rows_per_micro_batch, settings.eval_rows_per_micro_batch,
          settings.objective.grpo.mask_truncated_completions};
}

// Each group becomes the fewest rows, of nearly equal numbers of samples, that fit a micro-batch and occupy the data
// ranks. The samples keep their order. The experts' balancing loss is computed for each row, so it needs whole groups.
std::vector<data::Example> OnlineSteps::divided(const std::vector<data::Example>& groups, int64_t most_samples) const {
  if (learner_.runner.settings().router_loss != 0) return groups;
  const auto fits = [&](const data::Example& row) { return row.tokens() <= place_.layout.micro_batch_tokens; };
  std::vector<data::Example> rows;
  for (const data::Example& group : groups) {
    const int64_t size = std::ssize(group.completions);
    const int64_t fewest =
        std::min(size, std::max(ceil_div(size, most_samples), place_.mesh.data.size() / std::ssize(groups)));
    std::vector<data::Example> parts;
    for (int64_t count = fewest; count <= size && (parts.empty() || !std::ranges::all_of(parts, fits)); ++count) {
      parts.clear();
      for (int64_t i = 0; i < count; ++i) parts.push_back(part_of(group, split(size, count, i)));
    }
    std::ranges::move(parts, std::back_inserter(rows));
  }
  return rows;
}

// The sampler's own log-probabilities round differently from a training pass's, so they are not used. And every pass of
// a step drops the same inputs. A ratio or a KL thus measures the change in the weights, and nothing else.
void OnlineSteps::score(std::vector<data::Example>& groups, const train::BatchRunner& runner, int64_t most_samples,
                        const train::BatchRunner::Dropout& dropout) const {
  std::vector<data::Example> rows = divided(groups, most_samples);
  std::vector<data::Rollout*> rollouts;  // In the order that `rows` has them in.
  for (data::Example& group : groups) {
    for (data::Completion& completion : group.completions) rollouts.push_back(&completion.rollout.value());
  }
  const auto run = [&](const char* name, const objectives::Outputs& outputs,
                       std::vector<float> data::Rollout::* logprobs) {
    const Timers::Phase phase = place_.device.phase(name);
    auto next = rollouts.begin();
    for (std::vector<train::CompletionScores>& of_row : runner.forward_only(data::batch_of(rows), outputs, dropout)) {
      for (train::CompletionScores& scores : of_row) {
        data::Rollout& rollout = **next++;
        rollout.*logprobs = std::move(scores.logprobs);
        if (outputs.scalars) rollout.old_values = std::move(scores.scalars);
      }
    }
  };
  if (settings_.scores_before_updates(objective_))
    run("old_policy", objective_.outputs(), &data::Rollout::old_logprobs);
  if (!objective_.needs_reference()) return;
  learner_.model.parameters.swap_with_reference();
  run("reference", {.temperature = objective_.outputs().temperature}, &data::Rollout::reference_logprobs);
  learner_.model.parameters.swap_with_reference();
}

// The means over the updates that were made. If none was, the last attempt.
train::UpdateResult OnlineSteps::update(const std::vector<data::Example>& groups, int64_t step, double rate,
                                        std::vector<std::string>& warnings) {
  const uint64_t seed = rollouts_.settings().seed;
  const RandomStream shuffle = RandomStream(seed).fork("mini-batches").fork(step);
  std::vector<train::UpdateResult> made;
  std::vector<train::UpdateResult> skipped;
  // How a group is divided into rows depends on the layout, so its samples are shared out among the updates first.
  const bool shares_groups = rollouts_.settings().group > 1 && settings_.updates.mini_batches > 1;
  std::vector<std::vector<data::Example>> shares =
      sample_shares(groups, shares_groups ? settings_.updates.mini_batches : 1, shuffle.fork("samples"));
  std::vector<data::Batch> batches;
  for (std::vector<data::Example>& rows : shares) {
    rows = divided(rows, settings_.train_micro_batch);
    batches.push_back(data::batch_of(rows));
  }
  for (int64_t epoch = 0; epoch < settings_.updates.epochs; ++epoch) {
    for (const data::Batch& batch :
         shares_groups ? batches : mini_batches(batches.front(), settings_.updates, shuffle.fork(epoch))) {
      const train::UpdateResult result = learner_.update(objective_, batch, train::dropout_of_step(seed, step), rate);
      (result.is_skipped ? skipped : made).push_back(result);
    }
  }
  if (made.empty()) return skipped.back();
  if (!skipped.empty()) {
    warnings.push_back(fmt::format("step {}: {} of its {} updates are skipped for their loss or gradient.", step,
                                   skipped.size(), skipped.size() + made.size()));
  }
  return mean_of(made);
}

double OnlineSteps::needed_flops(const RolloutBatch& batch) const {
  const objectives::Outputs outputs = objective_.outputs();
  double flops = batch.reward_flops;
  for (const data::Example& row : batch.rows) {
    flops += flops_.sampling(row) + static_cast<double>(settings_.updates.epochs) * flops_.training(row, outputs);
    if (settings_.scores_before_updates(objective_)) flops += flops_.forward(row, outputs);
    if (objective_.needs_reference()) flops += flops_.forward(row, {});
    if (const auto& teacher = learner_.runner.teacher()) flops += train::NeededFlops(*teacher->model).forward(row, {});
  }
  return flops;
}

train::StepResult OnlineSteps::take(const data::Batch& rows, int64_t step, double rate) {
  RolloutBatch batch = rollouts_.of_step(rows, step);
  const data::Batch groups = data::batch_of(batch.rows);
  const Stopwatch stopwatch;
  score(batch.rows, learner_.runner, settings_.train_micro_batch,
        train::dropout_of_step(rollouts_.settings().seed, step));
  rollouts_.rewards().refuse_surplus();  // The last moment at which these rewards have not changed the weights.
  train::StepResult result{.totals = {.sums = objective_.compute_advantages(groups),
                                      .steps = 1,
                                      .rows = std::ssize(rows) * rollouts_.settings().group}};
  result.update = update(batch.rows, step, rate, result.warnings);
  place_.device.backend().synchronize();

  output::StepTotals& totals = result.totals;
  totals.sums.insert(result.update.metrics.begin(), result.update.metrics.end());
  totals.sums["training_seconds"] = stopwatch.seconds();
  totals.sums.merge(batch.costs);
  totals.sums.merge(sample_metrics(groups));
  add_logged_metrics(totals.sums, groups);
  // A step in which no sample has a reward must not spoil the mean over the steps of a logged line.
  std::erase_if(totals.sums, [](const auto& sum) { return sum.first == "reward" && std::isnan(sum.second); });
  for (const data::Example* group : groups) totals.tokens += group->tokens();
  totals.flops = needed_flops(batch);
  if (!learner_.runner.teacher()) {  // The warnings are about rewards.
    std::ranges::move(watch_.observe(step, groups, objective_.kl_penalty(totals.sums)),
                      std::back_inserter(result.warnings));
  }
  result.samples = std::move(batch.rows);
  return result;
}

train::Evaluation OnlineSteps::evaluate(const data::Batch& rows) {
  HeldOutRollouts batch = rollouts_.of_held_out(rows);
  const train::BatchRunner runner = learner_.runner.for_evaluation();
  score(batch.rows, runner, settings_.eval_micro_batch, std::nullopt);

  // An adaptive KL coefficient must not follow the held-out samples.
  const std::map<std::string, double> state = objective_.state();
  objectives::Metrics metrics = objective_.compute_advantages(data::batch_of(batch.rows));
  objective_.restore(state);
  std::vector<data::Example> parts = divided(batch.rows, settings_.eval_micro_batch);
  metrics.merge(runner.evaluate(objective_, data::batch_of(parts)));
  metrics.merge(batch.metrics);
  add_logged_metrics(metrics, data::batch_of(batch.rows));
  return train::Evaluation(metrics, std::move(batch.rows));
}

}  // namespace preftune::rl
