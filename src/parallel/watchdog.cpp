#include "parallel/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/timer.h"
#include "parallel/deadline.h"
#include "parallel/hosts.h"

namespace preftune::parallel {
namespace {

// All in seconds.
constexpr double kTick = 0.1;
constexpr double kLongestBeat = 5;
constexpr double kShortestWaitReported = 0.02;
constexpr double kLongestPoll = 0.5;  // A wait is over when watch() has not been called for so long.
constexpr double kShortestSuspension = 1.5;
constexpr double kTurn = 2;
constexpr double kTimeToUnwind = 2;
constexpr double kTimeToAbort = 10;

void sleep_for(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

}  // namespace

Watchdog::Watchdog(int rank, int ranks, double timeout)
    : rank_(rank),
      ranks_(ranks),
      timeout_(timeout),
      hosts_(ranks == 1 ? 1 : 0, host_name()),
      heartbeat_(rank, ranks),
      alive_at_(now_seconds()),
      thread_([this](const std::stop_token& finishing) { keep_watch(finishing); }) {}

void Watchdog::set_hosts(std::vector<std::string> hosts) {
  const std::lock_guard lock(mutex_);
  hosts_ = std::move(hosts);
}

std::string Watchdog::set_phase(std::string phase) {
  const std::lock_guard lock(mutex_);
  return std::exchange(phase_, std::move(phase));
}

void Watchdog::watch(Activity activity, std::string_view waiting_in, double seconds) {
  if (fired_) throw Error("the job hangs");
  if (seconds < kShortestWaitReported) return;
  const double now = now_seconds();
  const std::lock_guard lock(mutex_);
  waiting_as_ = activity;
  waiting_in_ = waiting_in;
  waiting_since_ = now - seconds;
  waiting_until_ = now;
}

void Watchdog::watch_call(std::string_view waiting_in, const std::function<void()>& call) {
  const auto wait_until = [&](double time) {
    const std::lock_guard lock(mutex_);
    waiting_until_ = time;
  };
  watch(Activity::kCollective, waiting_in, kShortestWaitReported);
  wait_until(std::numeric_limits<double>::infinity());
  call();
  wait_until(0);
}

void Watchdog::leave_mpi_alone() {
  const std::lock_guard lock(mpi_mutex_);
  may_call_mpi_ = false;
}

void Watchdog::finish() {
  {
    const std::lock_guard lock(mpi_mutex_);
    may_call_mpi_ = true;
  }
  watch_call("the end of the job", [&] {
    thread_.request_stop();
    thread_.join();
  });
}

void Watchdog::abort(int status) {
  if (ranks_ == 1) _exit(status);
  const Deadline last_resort(kTimeToAbort, "", status);
  if (!aborting_.exchange(true)) {
    leave_mpi_alone();
    MPI_Abort(MPI_COMM_WORLD, status);
  }
  for (;;) pause();
}

RankReport Watchdog::report(double now) {
  const Pulse::Reading pulse = pulse_.take();
  if (pulse.alive) alive_at_ = now;
  const std::lock_guard lock(mutex_);
  if (now < waiting_until_ + kLongestPoll) {
    return {rank_, waiting_as_, std::min(now, waiting_until_) - waiting_since_, waiting_in_, phase_};
  }
  const Activity activity = pulse.alive      ? Activity::kWorking
                            : pulse.flushing ? Activity::kFlushing
                                             : Activity::kBlocked;
  return {rank_, activity, now - alive_at_, pulse.blocked_in, phase_};
}

std::vector<RankReport> Watchdog::exchange(const RankReport& mine, bool speak) {
  const std::lock_guard lock(mpi_mutex_);
  if (!may_call_mpi_) return {mine};
  if (speak) heartbeat_.send(mine);
  return heartbeat_.listen(mine);
}

void Watchdog::keep_watch(const std::stop_token& finishing) try {
  const double beat = std::clamp(timeout_ / 10, kTick, kLongestBeat);
  // The ranks that know the most speak first, so that the job ends with one message.
  const double turn = rank_ == 0 ? 0 : beat + (rank_ == ranks_ - 1 ? kTurn : 2 * kTurn);
  Deadline mpi_returns(timeout_ + kTimeToAbort,
                       fmt::format("MPI has stopped responding on rank {} ({}).", rank_, host_name()));
  double awake_since = now_seconds();
  double spoke_at = awake_since;
  double calm_at = awake_since;
  int verdicts_in_a_row = 0;
  for (double before = awake_since;;) {
    // Messages move only while MPI is called, and at the end no other thread calls it.
    const bool leaving = finishing.stop_requested();
    if (leaving) {
      sleep_for(kTick / 100);
    } else {
      nap(finishing, kTick);
    }
    mpi_returns.renew();
    const bool speak = now_seconds() - spoke_at >= beat;
    if (speak) spoke_at = now_seconds();
    const RankReport mine = report(now_seconds());
    if (leaving) {
      const std::lock_guard lock(mpi_mutex_);
      heartbeat_.send({.rank = rank_, .activity = Activity::kLeft});
      if (heartbeat_.is_over()) return;
    }

    std::vector<RankReport> reports = exchange(mine, speak && !leaving);
    // Slurm may suspend a whole job, and a shell may too. That time is held against no one. The clock is read after the
    // reports are made, so a suspension that shows in them shows here.
    const double now = now_seconds();
    if (now - std::exchange(before, now) > std::max(kShortestSuspension, timeout_ / 4)) awake_since = now;
    for (RankReport& heard : reports) {
      if (heard.activity == Activity::kAborting) fire("");
      heard.seconds = std::min(heard.seconds, now - awake_since);
      heard.age = std::min(heard.age, now - awake_since);
    }
    std::unique_lock lock(mutex_);
    const std::optional<std::string> hang = find_hang(reports, ranks_, hosts_, timeout_);
    lock.unlock();
    if (!hang) calm_at = now;
    verdicts_in_a_row = hang ? verdicts_in_a_row + 1 : 0;
    if (verdicts_in_a_row > 1 && now - calm_at >= turn) fire(*hang);
  }
} catch (const std::exception& failure) {
  fire(fmt::format("rank {} ({}) has lost touch with the others: {}", rank_, host_name(), failure.what()));
}

void Watchdog::fire(const std::string& message) {
  const Deadline last_resort(kTimeToUnwind + kTimeToAbort, "");
  if (!message.empty()) print_error(message);
  try {
    exchange({.rank = rank_, .activity = Activity::kAborting}, true);
  } catch (const Error&) {
    abort(1);
  }
  leave_mpi_alone();
  // A main thread that is waiting now throws, which aborts NCCL's communicators and ends the reward programs.
  fired_ = true;
  sleep_for(kTimeToUnwind);
  abort(1);
}

}  // namespace preftune::parallel
