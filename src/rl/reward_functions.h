// Rewards from the user's Python functions. The bridge runs them as a reward program that is sent whole groups at once:
// the first line of a batch says, under the key "preftune", how many lines it has and where the run stands.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rl/reward_command.h"

namespace preftune::rl {

// What the functions get as `trainer_state`, by transformers' names.
struct TrainerState {
  int64_t global_step = 0;  // The steps that are done.
  int64_t max_steps = 0;
  double epoch = 0;
  int64_t num_input_tokens_seen = 0;
};

// One rank owns it. Its methods throw RewardError, as RewardCommand's do.
class RewardFunctions {
 public:
  // Starts the bridge, and waits until it has imported the functions.
  explicit RewardFunctions(const job::RewardSettings& settings);

  // The answers to lines from reward_sample(), of which each `group` in a row share a prompt. An answer has a reward
  // for each function, in their order.
  std::vector<std::string> score(std::vector<std::string> samples, int64_t group, const TrainerState& state);

  RewardCommand& bridge() { return bridge_; }

 private:
  int workers_;
  RewardCommand bridge_;
};

}  // namespace preftune::rl
