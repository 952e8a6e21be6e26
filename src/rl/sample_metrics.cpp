#include "rl/sample_metrics.h"

#include <algorithm>

#include "objectives/means.h"
#include "objectives/rollout.h"
#include "train/reward_error.h"

namespace preftune::rl {
namespace {

constexpr const char* kGreedyPass = "greedy_pass@1";
constexpr const char* kGreedyReward = "greedy_reward";

std::string pass_name(int64_t k) { return fmt::format("pass@{}", k); }

objectives::Metrics reward_metrics(const data::Batch& rows) {
  std::map<std::string, std::vector<double>> rewards;
  for (const data::Example* row : rows) {
    for (const data::Completion& completion : row->completions) {
      for (const auto& [name, value] : completion.rollout.value().named_rewards) rewards[name].push_back(value);
    }
  }
  objectives::Metrics metrics;
  for (const auto& [name, values] : rewards) {
    const objectives::Spread spread(values);
    metrics["rewards/" + name + "/mean"] = spread.mean;
    metrics["rewards/" + name + "/std"] = spread.deviation();
  }
  return metrics;
}

objectives::Metrics episode_metrics(const data::Batch& rows) {
  size_t episodes = 0;
  data::EpisodeLog sum;
  for (const data::Example* row : rows) {
    for (const data::Completion& completion : row->completions) {
      const data::EpisodeLog& episode = completion.rollout.value().episode;
      ++episodes;
      sum.turns += episode.turns;
      sum.tool_calls += episode.tool_calls;
      sum.failed_tool_calls += episode.failed_tool_calls;
    }
  }
  if (sum.turns == 0) return {};
  const auto share = [](int64_t count, size_t of) { return static_cast<double>(count) * objectives::mean_weight(of); };
  return {{"completions/mean_turns", share(sum.turns, episodes)},
          {"tools/call_frequency", share(sum.tool_calls, episodes)},
          {"tools/failure_frequency", share(sum.failed_tool_calls, sum.tool_calls)}};
}

bool passes(const job::PassSettings& settings, const data::Completion& completion) {
  const data::Rollout& sample = completion.rollout.value();
  if (settings.reward.empty()) return sample.reward >= settings.threshold;
  const auto named = sample.named_rewards.find(settings.reward);
  return named != sample.named_rewards.end() && named->second >= settings.threshold;
}

// One less the chance that k of a prompt's samples, drawn without replacement, all fail.
double pass_rate(const job::PassSettings& settings, const data::Batch& rows, int64_t k) {
  double sum = 0;
  for (const data::Example* row : rows) {
    const int64_t count = std::ssize(row->completions);
    const int64_t failed =
        count - std::ranges::count_if(row->completions, [&](auto& one) { return passes(settings, one); });
    double all_fail = 1;
    for (int64_t i = 0; i < k; ++i)
      all_fail *= static_cast<double>(std::max<int64_t>(0, failed - i)) / static_cast<double>(count - i);
    sum += 1 - all_fail;
  }
  return sum / static_cast<double>(rows.size());
}

}  // namespace

objectives::Metrics sample_metrics(const data::Batch& rows) {
  objectives::Metrics metrics = episode_metrics(rows);
  metrics.merge(reward_metrics(rows));
  return metrics;
}

void add_logged_metrics(objectives::Metrics& metrics, const data::Batch& rows) {
  std::map<std::string, std::vector<double>> logged;
  for (const data::Example* row : rows) {
    for (const data::Completion& completion : row->completions) {
      for (const auto& [name, value] : completion.rollout.value().logged_metrics) logged[name].push_back(value);
    }
  }
  for (const auto& [name, values] : logged) metrics.emplace(name, objectives::Spread(values).mean);
}

objectives::Metrics pass_metrics(const job::PassSettings& settings, const data::Batch& sampled,
                                 const data::Batch& greedy) {
  if (settings.ks.empty()) return {};
  if (!settings.reward.empty() && !reward_metrics(sampled).contains("rewards/" + settings.reward + "/mean")) {
    throw train::RewardError(
        "pass_reward is {}, but no completion of the eval set has a reward of that name. Check the name.",
        settings.reward);
  }
  objectives::Metrics metrics{{kGreedyPass, pass_rate(settings, greedy, 1)},
                              {kGreedyReward, objectives::rollout_metrics(greedy).at("reward")}};
  for (const int64_t k : settings.ks) metrics[pass_name(k)] = pass_rate(settings, sampled, k);
  return metrics;
}

std::vector<std::string> pass_metric_names(const job::PassSettings& settings) {
  if (settings.ks.empty()) return {};
  std::vector<std::string> names{kGreedyPass, kGreedyReward};
  std::ranges::transform(settings.ks, std::back_inserter(names), pass_name);
  return names;
}

}  // namespace preftune::rl
