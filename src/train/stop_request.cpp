#include "train/stop_request.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/timer.h"

namespace preftune::train {
namespace {

// The greatest of the ranks' causes counts.
enum Cause : int { kNone, kTimeLimit, kRequest, kInterrupt, kTermination };

// Schedulers, launchers and `timeout` signal a process and then its group, and that is one request.
constexpr int64_t kEchoMilliseconds = 500;
constexpr double kSafetyFactor = 1.5;
// For leaving and being requeued, but never more than a tenth of the job's time.
constexpr double kSecondsToLeave = 30;

std::atomic<bool> requested = false;
std::atomic<int> cancelling_signal = 0;
std::atomic<int64_t> cancelled_at = 0;
double program_start = 0;

void on_cancellation(int number) {
  timespec clock{};
  static_cast<void>(clock_gettime(CLOCK_MONOTONIC, &clock));
  const int64_t now = clock.tv_sec * 1000 + clock.tv_nsec / 1'000'000;
  if (int64_t first = 0; cancelled_at.compare_exchange_strong(first, now)) {
    cancelling_signal = number;
  } else if (now - first > kEchoMilliseconds) {
    static_cast<void>(std::signal(number, SIG_DFL));
    static_cast<void>(std::raise(number));
  }
}

void handle(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  require(sigaction(number, &action, nullptr) == 0, "the signal can be caught");
}

// A shell makes its background jobs ignore Ctrl-C, and they go on doing so.
bool is_ignored(int number) {
  struct sigaction action{};
  return sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

std::optional<double> deadline_of(const job::RunSettings& settings) {
  if (settings.time_limit_minutes) return program_start + 60 * *settings.time_limit_minutes;
  const std::optional<std::string> end = first_variable({"SLURM_JOB_END_TIME"});
  if (!end || !settings.stops_before_allocation_ends) return std::nullopt;
  const double left = std::strtod(end->c_str(), nullptr) - static_cast<double>(std::time(nullptr));
  if (now_seconds() + left > program_start) return now_seconds() + left;
  // The variable is not updated when an allocation is extended.
  log_warning("SLURM_JOB_END_TIME ({}) is not in the future, so this job has no time limit. Set time_limit_minutes.",
              *end);
  return std::nullopt;
}

}  // namespace

void Stop::leave() const {
  parallel::World::stop(reason + ". To go on, run it again with --resume_from_checkpoint auto.", status);
}

void listen_for_stop_requests() {
  program_start = now_seconds();
  handle(SIGUSR1, [](int) { requested = true; });
}

// The first rank keeps the time, since it alone knows how long a save takes to the end.
StopRequests::StopRequests(const parallel::World& world, const job::RunSettings& settings)
    : world_(world), deadline_(world.is_first() ? deadline_of(settings) : std::nullopt), last_check_(now_seconds()) {
  for (const int number : {SIGTERM, SIGINT}) {
    if (!is_ignored(number)) handle(number, on_cancellation);
  }
  if (deadline_) log_info("time limit in {}", format_duration(std::max(0.0, *deadline_ - last_check_)));
}

std::optional<Stop> StopRequests::check(double seconds_to_save) {
  const double now = now_seconds();
  longest_stretch_ = std::max(longest_stretch_, now - std::exchange(last_check_, now));
  Cause cause = kNone;
  if (deadline_) {
    const double to_leave = std::min(kSecondsToLeave, (*deadline_ - program_start) / 10);
    if (now + kSafetyFactor * (longest_stretch_ + seconds_to_save) + to_leave >= *deadline_) cause = kTimeLimit;
  }
  if (requested) cause = kRequest;
  if (const int number = cancelling_signal; number != 0) cause = number == SIGINT ? kInterrupt : kTermination;
  switch (world_.all().max(cause)) {
    case kTimeLimit:
      return Stop{"before the time limit", kRunAgainStatus};
    case kRequest:
      return Stop{"on request", kRunAgainStatus};
    case kInterrupt:
      return Stop{"by Ctrl-C", 128 + SIGINT};
    case kTermination:
      return Stop{"by SIGTERM", 128 + SIGTERM};
    default:
      return std::nullopt;
  }
}

}  // namespace preftune::train
