// What the objectives on sampled completions share.
#pragma once

#include <span>

#include "objectives/dual.h"
#include "objectives/objective.h"

namespace preftune::objectives {

// The variance has the divisor count - 1, and is 0 for one value. Equal values have exactly themselves as their mean.
struct Spread {
  explicit Spread(std::span<const double> values);

  double deviation() const { return std::sqrt(variance); }
  bool is_zero() const { return deviation() < 1e-8; }  // As TRL tests it.

  double mean = 0;
  double variance = 0;
};

// Of all samples that have one, in order.
std::vector<double> rewards_of(const data::Batch& rows);

// Whether no sample is better than another, within the tolerance below which the advantages are zero.
bool have_equal_rewards(const data::Batch& rows);

// The mean number of sampled tokens, and the share that reached the length limit.
Metrics length_metrics(const data::Batch& rollout);

// Those, the mean and the deviation of the rewards, and the sampling gap if the samples have their old
// log-probabilities.
Metrics rollout_metrics(const data::Batch& rollout);

// An estimate of KL(policy, reference) from one token that is never negative.
inline Dual k3_estimate(Dual logprob, double reference) {
  const Dual log_ratio = reference - logprob;
  return tamed_exp(log_ratio) - 1 - log_ratio;
}

}  // namespace preftune::objectives
