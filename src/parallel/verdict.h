// Decides from what the ranks say of themselves whether a job hangs, and words the diagnosis.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace preftune::parallel {

enum class Activity : uint8_t {
  kWorking,
  kBlocked,     // In a system call, with no sign of life.
  kFlushing,    // The same, while data goes to a disk.
  kOnGpu,       // It waits for its own GPU.
  kCollective,  // It waits for ranks that should be close behind.
  kMeeting,     // It waits for ranks that may have long work to do.
  kLeft,        // It has reached the end of the job.
  kAborting,    // It knows that the job hangs, and the message is out.
};

struct RankReport {
  int rank = 0;
  Activity activity = Activity::kWorking;
  double seconds = 0;  // For which the activity has lasted.
  std::string what;    // "an all-reduce of the data group", "reading /data/rows.jsonl"
  std::string phase;   // "saving checkpoint-40"
  double age = 0;      // Seconds since this was heard.
};

// The message, if the job hangs. `reports` are of some or all of `ranks` ranks, in ascending order.
std::optional<std::string> find_hang(std::span<const RankReport> reports, int ranks, std::span<const std::string> hosts,
                                     double timeout);

}  // namespace preftune::parallel
