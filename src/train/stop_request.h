// What asks a job to stop at the next point from which it can go on: SIGUSR1, SIGTERM, Ctrl-C and the time limit.
#pragma once

#include <optional>
#include <string>

#include "job/run_settings.h"
#include "parallel/world.h"

namespace preftune::train {

// Called when the program starts. From here on, SIGUSR1 no longer ends the process.
void listen_for_stop_requests();

// The exit status of a job that has stopped in order to be started again.
inline constexpr int kRunAgainStatus = 75;

struct Stop {
  std::string reason;  // "on request"
  int status = 0;

  // By SIGTERM or Ctrl-C. Its status is that of a process which the signal had ended, so that no script requeues it.
  bool is_cancellation() const { return status > 128; }
  // Collective. Ends the job, and tells the user how to go on.
  [[noreturn]] void leave() const;
};

class StopRequests {
 public:
  // From here on there is something to save, so only a second SIGTERM or Ctrl-C ends the process at once.
  StopRequests(const parallel::World& world, const job::RunSettings& settings);

  // Collective. The time limit leaves room for the longest stretch so far between two calls, and then for a save.
  std::optional<Stop> check(double seconds_to_save);

 private:
  const parallel::World& world_;
  std::optional<double> deadline_;  // On the clock of now_seconds().
  double last_check_;
  double longest_stretch_ = 0;
};

}  // namespace preftune::train
