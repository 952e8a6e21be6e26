#include "objectives/sampling_gap.h"

#include <cmath>

#include "objectives/means.h"

namespace preftune::objectives {
namespace {

constexpr const char* kMeanGap = "sampling/sampling_logp_difference/mean";
constexpr const char* kLargestGap = "sampling/sampling_logp_difference/max";

}  // namespace

Metrics SamplingGap::of_old_logprobs(const data::Batch& rollout) {
  Metrics metrics;
  SamplingGap gap;
  gap.start(rollout, /*with_old_logprobs=*/true, metrics);
  for (const data::Example* row : rollout) {
    for (const data::Completion& one : row->completions) gap.add(*one.rollout, one.rollout->old_logprobs, metrics);
  }
  return metrics;
}

void SamplingGap::prepare(const data::Batch& batch, Metrics& metrics) {
  start(batch, /*with_old_logprobs=*/false, metrics);
}

void SamplingGap::loss(const data::Example& row, const RowScores& scores, Metrics& metrics) const {
  for (size_t i = 0; i < row.completions.size(); ++i)
    add(row.completions[i].rollout.value(), scores.logprobs.completions[i], metrics);
}

Reduction SamplingGap::reduction_of(const std::string& metric) {
  return metric == kLargestGap ? Reduction::kMax : Reduction::kSum;
}

void SamplingGap::start(const data::Batch& batch, bool with_old_logprobs, Metrics& metrics) {
  tokens_ = 0;
  for (const data::Example* row : batch) {
    for (const data::Completion& completion : row->completions) {
      const std::optional<data::Rollout>& sample = completion.rollout;
      if (sample && sample->old_logprobs.empty() != with_old_logprobs) tokens_ += sample->sampler_logprobs.size();
    }
  }
  if (tokens_ > 0) metrics[kMeanGap] = metrics[kLargestGap] = 0;
}

void SamplingGap::add(const data::Rollout& sample, std::span<const float> logprobs, Metrics& metrics) const {
  if (tokens_ == 0) return;
  double& mean = metrics[kMeanGap];
  double& largest = metrics[kLargestGap];
  for (size_t t = 0; t < std::min(logprobs.size(), sample.sampler_logprobs.size()); ++t) {
    const double gap = std::abs(static_cast<double>(logprobs[t]) - sample.sampler_logprobs[t]);
    mean += gap * mean_weight(tokens_);
    largest = std::max(largest, gap);
  }
}

}  // namespace preftune::objectives
