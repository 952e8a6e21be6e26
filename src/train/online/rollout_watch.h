// Warns of the ways in which PPO and GRPO fail quietly. Each warning is given once.
#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "train/settings.h"

namespace preftune::train {

class RolloutWatch {
 public:
  explicit RolloutWatch(const JobSettings& settings) : settings_(settings) {}

  // The warnings that this step's metrics give rise to.
  std::vector<std::string> observe(int64_t step, int64_t samples, const objectives::Metrics& metrics);

 private:
  enum class Trouble : uint8_t { kAllCut, kEqualRewards, kNegativeKl, kGrowingKl };

  void warn(Trouble trouble, std::string text);
  void watch_rewards(int64_t step, int64_t samples, const objectives::Metrics& metrics);
  void watch_kl(int64_t step, const objectives::Metrics& metrics);

  const JobSettings& settings_;
  int64_t equal_in_a_row_ = 0;
  std::deque<double> recent_kl_;  // Of a whole answer.
  std::set<Trouble> told_;
  std::vector<std::string> warnings_;
};

}  // namespace preftune::train
