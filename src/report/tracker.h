// An experiment tracker, W&B or MLflow. Its own client runs in a child process, which follows metrics.jsonl and
// samples.jsonl as they grow. So training never waits for it, and its failure is only a warning.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "io/child_process.h"
#include "io/error_output.h"
#include "job/run_settings.h"

namespace preftune::report {

enum class RunEnd : uint8_t { kFinished, kStopped, kFailed };

struct TrackedRun {
  std::string id;  // The same in every job of the run.
  std::string recipe;
  std::filesystem::path metrics;
  std::optional<std::filesystem::path> samples;
};

// No method throws.
class Tracker {
 public:
  // It is sent the lines that are written from now on.
  Tracker(std::string name, const job::TrackerSettings& settings, const TrackedRun& run);

  // Logs what the client has to say. It does not block.
  void poll();
  // Asks it to send the rest and to close the run, and then waits a limited time for that.
  void start_closing(RunEnd end);
  void wait(RunEnd end);

 private:
  void exchange();
  void give_up(const std::string& why);

  std::string name_;
  io::ErrorOutput errors_;
  std::optional<io::ChildProcess> client_;
  std::string unsent_;
  std::string unread_;
};

}  // namespace preftune::report
