// Rewards from a program of the user's. It is started once, reads a JSON line for each sample, and answers each with a
// line that holds a RewardAnswer. The Python bridge is such a program too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "job/reward_settings.h"
#include "train/reward_error.h"

namespace preftune::rl {

// One line of valid UTF-8: `row`, which is a JSON object that has a "prompt", with the text as its "completion", and
// the ids, if there are any, as its "completion_ids".
std::string reward_sample(std::string_view row, std::string_view completion, std::span<const int32_t> ids = {});

// One rank owns it. Nothing here communicates.
class RewardCommand {
 public:
  // If the program is the Python bridge, `functions` are the reward_funcs that it runs, by which messages name it.
  explicit RewardCommand(job::RewardCommandSettings settings, std::string functions = {});
  // Closes the programs' input, and gives them a moment to end by themselves.
  ~RewardCommand();

  // The answers to lines from reward_sample(), in their order, each of which RewardAnswer can parse. The lines go to
  // the first worker that is free, `batch` at a time. What the programs write to their error output is logged. After a
  // RewardError they are gone, and this is of no use.
  std::vector<std::string> score(std::span<const std::string> samples, size_t batch = 1);

  // Throws RewardError if a program has written anything since its last answer. Answers bear no number, so a surplus
  // line passes for the next sample's, and may show only as one line too many after the last.
  void refuse_surplus();

  // Ends the programs, and makes sure that they wrote as many lines as they read. Throws RewardError.
  void finish();

 private:
  class Worker;

  void ending_on_failure(const std::function<void()>& work);
  std::vector<std::string> distribute(std::span<const std::string> samples, size_t batch);
  void wait_for_any(double seconds) const;

  job::RewardCommandSettings settings_;
  std::string functions_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace preftune::rl
