// Ends a job that hangs, and says why. On each rank a thread tells the others what the main thread is doing, and judges
// what it hears. It does not depend on the main thread, which may be blocked anywhere.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "parallel/heartbeat.h"
#include "parallel/pulse.h"

namespace preftune::parallel {

// All calls are the main thread's.
class Watchdog {
 public:
  // MPI must be running, with MPI_THREAD_MULTIPLE.
  Watchdog(int rank, int ranks, double timeout);

  void set_hosts(std::vector<std::string> hosts);
  // Returns the one before.
  std::string set_phase(std::string phase);

  // A rank that polls calls this over and over. Throws Error once the job is found to hang.
  void watch(Activity activity, std::string_view waiting_in, double seconds);
  // For a collective that cannot be polled.
  void watch_call(std::string_view waiting_in, const std::function<void()>& call);

  // The job hangs, and a message has said so.
  bool has_fired() const { return fired_; }

  // For a failing rank that leaves transfers unfinished. Any MPI call would move them on, into memory that is freed.
  void leave_mpi_alone();

  // Collective. After it the watchdog makes no MPI call.
  void finish();

  // Ends all ranks, and this one even if MPI cannot.
  [[noreturn]] void abort(int status);

 private:
  void keep_watch(const std::stop_token& finishing);
  RankReport report(double now);
  std::vector<RankReport> exchange(const RankReport& mine, bool speak);
  [[noreturn]] void fire(const std::string& message);

  const int rank_;
  const int ranks_;
  const double timeout_;
  std::atomic<bool> fired_ = false;
  std::atomic<bool> aborting_ = false;

  std::mutex mutex_;  // For the next six.
  std::vector<std::string> hosts_;
  std::string phase_;
  Activity waiting_as_ = Activity::kCollective;
  std::string waiting_in_;
  double waiting_since_ = 0;
  double waiting_until_ = 0;

  std::mutex mpi_mutex_;  // For the next two.
  Heartbeat heartbeat_;
  bool may_call_mpi_ = true;

  Pulse pulse_;
  double alive_at_;
  std::jthread thread_;
};

}  // namespace preftune::parallel
