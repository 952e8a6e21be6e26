// What the objectives on pairs share. In their Duals, the inputs are the chosen and the rejected log-probability.
#pragma once

#include "objectives/dual.h"
#include "objectives/means.h"
#include "objectives/objective.h"

namespace preftune::objectives {

struct Pair {
  Dual chosen;
  Dual rejected;

  Dual margin() const { return chosen - rejected; }
  Pair operator*(double factor) const { return {chosen * factor, rejected * factor}; }
};

inline Pair total_logprobs(const RowScores& scores) {
  return {Dual::first_input(total_logprob(scores.logprobs.completions[data::kChosen])),
          Dual::second_input(total_logprob(scores.logprobs.completions[data::kRejected]))};
}

inline Pair per_token(const Pair& totals, const data::Example& row) {
  return {totals.chosen / static_cast<double>(row.completions[data::kChosen].size()),
          totals.rejected / static_cast<double>(row.completions[data::kRejected].size())};
}

inline size_t chosen_tokens(const data::Batch& batch) {
  size_t tokens = 0;
  for (const data::Example* row : batch) tokens += row->completions[data::kChosen].size();
  return tokens;
}

// The Bradley-Terry loss of a margin, if a share `smoothing` of the labels is wrong.
inline Dual logistic_loss(Dual margin, double smoothing) {
  return (1 - smoothing) * softplus(-margin) + smoothing * softplus(margin);
}

// Takes a row's share of the batch's loss.
inline void add_pair_loss(Metrics& metrics, const RowGradients& gradients, Dual loss) {
  metrics["loss"] += loss.value;
  fill(gradients.logprobs.completions[data::kChosen], loss.by_first);
  fill(gradients.logprobs.completions[data::kRejected], loss.by_second);
}

// `weight` is one over the rows in the batch.
inline void add_pair_metrics(Metrics& metrics, double weight, const Pair& logprobs, const Pair& rewards) {
  metrics["logps/chosen"] += weight * logprobs.chosen.value;
  metrics["logps/rejected"] += weight * logprobs.rejected.value;
  metrics["rewards/chosen"] += weight * rewards.chosen.value;
  metrics["rewards/rejected"] += weight * rewards.rejected.value;
  metrics["rewards/margins"] += weight * rewards.margin().value;
  metrics["rewards/accuracies"] += rewards.margin().value > 0 ? weight : 0;
}

inline Metrics with_pair_metrics(Metrics metrics) {
  add_pair_metrics(metrics, 0, {}, {});
  return metrics;
}

}  // namespace preftune::objectives
