#include "objectives/rollout.h"

#include <limits>

#include "objectives/means.h"
#include "objectives/sampling_gap.h"

namespace preftune::objectives {

Spread::Spread(std::span<const double> values) {
  if (values.empty()) return;
  for (const double value : values) mean += value - values[0];
  mean = values[0] + mean * mean_weight(values.size());
  for (const double value : values) variance += (value - mean) * (value - mean);
  variance *= mean_weight(values.size() - 1);
}

std::vector<double> rewards_of(const data::Batch& rows) {
  std::vector<double> rewards;
  for (const data::Example* row : rows) {
    for (const data::Completion& completion : row->completions) {
      if (const double reward = completion.rollout.value().reward; !std::isnan(reward)) rewards.push_back(reward);
    }
  }
  return rewards;
}

bool have_equal_rewards(const data::Batch& rows) { return Spread(rewards_of(rows)).is_zero(); }

Metrics length_metrics(const data::Batch& rollout) {
  double tokens = 0;
  double cut = 0;
  size_t samples = 0;
  for (const data::Example* row : rollout) {
    samples += row->completions.size();
    for (const data::Completion& completion : row->completions) {
      tokens += static_cast<double>(completion.loss_tokens());
      cut += completion.rollout->ended ? 0 : 1;
    }
  }
  return {{"completions/mean_length", tokens * mean_weight(samples)},
          {"completions/clipped_ratio", cut * mean_weight(samples)}};
}

Metrics rollout_metrics(const data::Batch& rollout) {
  const std::vector<double> rewards = rewards_of(rollout);
  const Spread spread(rewards);
  Metrics metrics = length_metrics(rollout);
  metrics["reward"] = rewards.empty() ? std::numeric_limits<double>::quiet_NaN() : spread.mean;
  metrics["reward_std"] = spread.deviation();
  metrics.merge(SamplingGap::of_old_logprobs(rollout));
  return metrics;
}

}  // namespace preftune::objectives
