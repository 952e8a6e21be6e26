// How far the sampler's log-probabilities are from the trainer's on the same weights, as the mean and the largest
// difference of a token. It needs no pass of its own: the trainer's are the old log-probabilities where a step computes
// those, and else those of its one update.
#pragma once

#include <span>

#include "objectives/objective.h"

namespace preftune::objectives {

class SamplingGap {
 public:
  // Of a whole step. Empty if its samples have no old log-probabilities.
  static Metrics of_old_logprobs(const data::Batch& rollout);

  // For an objective's methods of the same names. They add nothing if the samples have old log-probabilities.
  void prepare(const data::Batch& batch, Metrics& metrics);
  void loss(const data::Example& row, const RowScores& scores, Metrics& metrics) const;
  static Reduction reduction_of(const std::string& metric);

 private:
  void start(const data::Batch& batch, bool with_old_logprobs, Metrics& metrics);
  void add(const data::Rollout& sample, std::span<const float> logprobs, Metrics& metrics) const;

  size_t tokens_ = 0;  // That are compared.
};

}  // namespace preftune::objectives
