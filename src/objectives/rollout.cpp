#include "objectives/rollout.h"

#include "objectives/shares.h"

namespace preftune::objectives {

Spread::Spread(std::span<const double> values) {
  if (values.empty()) return;
  for (const double value : values) mean += value - values[0];
  mean = values[0] + mean * share_of(values.size());
  for (const double value : values) variance += (value - mean) * (value - mean);
  variance *= share_of(values.size() - 1);
}

std::vector<double> rewards_of(const data::Batch& rows) {
  std::vector<double> rewards;
  for (const data::Row* row : rows) {
    for (const data::Sample& sample : row->samples) rewards.push_back(sample.reward);
  }
  return rewards;
}

Metrics rollout_metrics(const data::Batch& rollout) {
  const std::vector<double> rewards = rewards_of(rollout);
  double tokens = 0;
  double cut = 0;
  for (const data::Row* row : rollout) {
    tokens += static_cast<double>(row->tokens() - std::ssize(row->prompt));
    cut += static_cast<double>(std::ranges::count(row->samples, false, &data::Sample::ended));
  }
  const Spread spread(rewards);
  return {{"reward", spread.mean},
          {"reward_std", spread.deviation()},
          {"completions/mean_length", tokens * share_of(rewards.size())},
          {"completions/clipped_ratio", cut * share_of(rewards.size())}};
}

}  // namespace preftune::objectives
