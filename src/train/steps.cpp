#include "train/steps.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace preftune::train {

Evaluation::Evaluation(const objectives::Metrics& plain, std::vector<data::Example> sampled)
    : has_diverged(plain.contains("loss") && !std::isfinite(plain.at("loss"))), samples(std::move(sampled)) {
  for (const auto& [name, value] : plain) metrics["eval_" + name] = value;
}

StepResult OfflineSteps::take(const data::Batch& rows, int64_t step, double rate) {
  StepResult result{.update = learner_.update(objective_, rows, dropout_of_step(seed_, step), rate)};
  output::StepTotals& totals = result.totals = {.sums = result.update.metrics, .steps = 1, .rows = std::ssize(rows)};
  for (const data::Example* row : rows) {
    totals.tokens += row->tokens();
    totals.flops += flops_.training(*row, objective_.outputs());
  }
  for (const data::Example* row : objective_.pre_pass_rows(rows)) totals.flops += flops_.forward(*row, {});
  return result;
}

Evaluation OfflineSteps::evaluate(const data::Batch& rows) {
  const objectives::Metrics metrics = learner_.runner.evaluate(objective_, rows);
  const Timers::Phase phase = place_.device.phase("sampling");
  return Evaluation(metrics, sample_for_evaluation(place_, learner_.model, sampling_));
}

RandomStream dropout_of_step(uint64_t seed, int64_t step) { return RandomStream(seed).fork("dropout").fork(step); }

objectives::Metrics evaluation_keys(const objectives::ObjectiveSettings& settings, bool has_router_loss,
                                    const data::Dataset& held_out) {
  // Which keys there are depends on the kinds of rows, and not on their scores, which are still unknown.
  std::vector<data::Example> kinds;
  for (const data::Example& row : held_out.rows) {
    if (std::ranges::count(kinds, row.desirable, &data::Example::desirable) == 0) kinds.push_back(row);
  }
  for (data::Example& row : kinds) {
    for (data::Completion& completion : row.completions) completion.reference_logprob = completion.policy_logprob = 0;
    row.mismatched = &row;
  }
  const std::unique_ptr<objectives::Objective> objective = objectives::make_objective(settings);
  objectives::Metrics metrics = objective->prepare(data::batch_of(kinds));
  if (has_router_loss) metrics["aux_loss"] = 0;
  if (auto* online = dynamic_cast<objectives::OnlineObjective*>(objective.get())) {
    const data::Rollout rollout{.old_logprobs = {0}, .reference_logprobs = {0}, .old_values = {0}};
    data::Example row{.prompt = {0}, .completions = {{.tokens = {0}, .rollout = rollout}}};
    metrics.merge(online->compute_advantages({&row}));
  }
  return Evaluation(metrics).metrics;
}

}  // namespace preftune::train
