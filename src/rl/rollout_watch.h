// Warns of the ways in which PPO and GRPO fail quietly. Each warning is given once.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "generate/settings.h"
#include "objectives/objective.h"

namespace preftune::rl {

class RolloutWatch {
 public:
  RolloutWatch(generate::GenerationSettings generation, bool masks_truncated)
      : generation_(std::move(generation)), masks_truncated_(masks_truncated) {}

  // The warnings that a step gives rise to. There is a row for each prompt, with all its completions.
  std::vector<std::string> observe(int64_t step, const data::Batch& rows,
                                   const std::optional<objectives::KlPenalty>& penalty);

 private:
  enum class Trouble : uint8_t { kAllTruncated, kEqualRewards, kNegativeKl, kGrowingKl };

  void warn(Trouble trouble, std::string text);
  void watch_rewards(int64_t step, const data::Batch& rows);
  void watch_kl(int64_t step, double mean_length, const objectives::KlPenalty& penalty);

  generate::GenerationSettings generation_;
  bool masks_truncated_;
  int64_t equal_in_a_row_ = 0;
  std::deque<double> recent_kl_;  // Of a whole completion.
  std::set<Trouble> told_;
  std::vector<std::string> warnings_;
};

}  // namespace preftune::rl
