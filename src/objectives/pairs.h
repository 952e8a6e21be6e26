// What the objectives on pairs share.
#pragma once

#include <algorithm>
#include <cmath>

#include "objectives/objective.h"

namespace preftune {

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// log(1 + exp(x)), without overflow.
inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

struct Pair {
  double chosen = 0;
  double rejected = 0;

  double margin() const { return chosen - rejected; }
};

// `weight` is one over the rows in the batch.
inline void add_pair_metrics(Metrics& metrics, double weight, Pair logprobs, Pair rewards) {
  metrics["logps/chosen"] += weight * logprobs.chosen;
  metrics["logps/rejected"] += weight * logprobs.rejected;
  metrics["rewards/chosen"] += weight * rewards.chosen;
  metrics["rewards/rejected"] += weight * rewards.rejected;
  metrics["rewards/margins"] += weight * rewards.margin();
  metrics["rewards/accuracies"] += rewards.margin() > 0 ? weight : 0;
}

inline Metrics with_pair_metrics(Metrics metrics) {
  add_pair_metrics(metrics, 0, {}, {});
  return metrics;
}

inline void fill(std::span<float> gradients, double value) { std::ranges::fill(gradients, static_cast<float>(value)); }

}  // namespace preftune
