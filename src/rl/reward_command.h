// Rewards from a program of the user's. It is started once, reads a JSON line for each sample, and answers each with a
// line that holds a number.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "job/reward_settings.h"
#include "train/reward_error.h"

namespace preftune::rl {

// One line of valid UTF-8: `row`, which is a JSON object that has a "prompt", with the text as its "completion".
std::string reward_sample(std::string_view row, std::string_view completion);

// One rank owns it. Nothing here communicates.
class RewardCommand {
 public:
  explicit RewardCommand(job::RewardCommandSettings settings);
  // Closes the programs' input, and gives them a moment to end by themselves.
  ~RewardCommand();

  // The rewards of lines from reward_sample(), in their order. Each goes to the first worker that is free. What the
  // programs write to their error output is logged. After a RewardError they are gone, and this is of no use.
  std::vector<double> score(std::span<const std::string> samples);

  // Throws RewardError if a program has written anything since its last answer. Answers bear no number, so a surplus
  // line passes for the next sample's, and may show only as one line too many after the last.
  void refuse_surplus();

  // Ends the programs, and makes sure that they wrote as many lines as they read. Throws RewardError.
  void finish();

 private:
  class Worker;

  void ending_on_failure(const std::function<void()>& work);
  std::vector<double> distribute(std::span<const std::string> samples);
  void wait_for_any(double seconds) const;

  job::RewardCommandSettings settings_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace preftune::rl
