#include "objectives/rollout.h"

#include "objectives/means.h"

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
    for (const data::Completion& completion : row->completions) rewards.push_back(completion.rollout.value().reward);
  }
  return rewards;
}

Metrics rollout_metrics(const data::Batch& rollout) {
  const std::vector<double> rewards = rewards_of(rollout);
  double tokens = 0;
  double cut = 0;
  for (const data::Example* row : rollout) {
    tokens += static_cast<double>(row->tokens() - std::ssize(row->prompt));
    for (const data::Completion& completion : row->completions) cut += completion.rollout->ended ? 0 : 1;
  }
  const Spread spread(rewards);
  return {{"reward", spread.mean},
          {"reward_std", spread.deviation()},
          {"completions/mean_length", tokens * mean_weight(rewards.size())},
          {"completions/clipped_ratio", cut * mean_weight(rewards.size())}};
}

}  // namespace preftune::objectives
