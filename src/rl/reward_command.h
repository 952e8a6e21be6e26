// Rewards from a program of the user's. It is started once, reads a JSON line for each sample, and answers each with a
// line that holds a RewardAnswer.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "job/reward_settings.h"
#include "rl/program_process.h"
#include "train/reward_error.h"

namespace preftune::rl {

// One rank owns it. Nothing here communicates. After a RewardError it is of no use.
class RewardCommand {
 public:
  explicit RewardCommand(job::RewardCommandSettings settings);
  ~RewardCommand();

  // Each sample goes to the first worker that is free, in the order of these calls.
  void submit(int64_t number, std::string sample) { queue_.push_back({number, std::move(sample)}); }
  bool busy() const;

  // Does not block. Returns the answers that have come, each of which RewardAnswer can parse. What the programs write
  // to their error output is logged. Throws RewardError.
  std::vector<ProgramAnswer> advance();
  void add_streams(std::vector<pollfd>& streams) const;

  // Throws RewardError if a program has written anything since its last answer. Answers bear no number, so a surplus
  // line passes for the next sample's, and may show only as one line too many after the last.
  void refuse_surplus();

  // Closes the programs' input, gives them a moment to end by themselves, and makes sure that they wrote as many lines
  // as they read. Throws RewardError.
  void finish();

 private:
  class Worker;

  job::RewardCommandSettings settings_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::deque<ProgramAnswer> queue_;  // Samples that no worker has yet.
};

}  // namespace preftune::rl
