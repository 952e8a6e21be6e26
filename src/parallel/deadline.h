// The last resort, for calls that may never return and that nothing can interrupt, such as MPI_Init and MPI_Abort.
#pragma once

#include <atomic>
#include <string>
#include <thread>

namespace preftune::parallel {

// Unless it is destroyed within `seconds`, it prints `message` as an error, if there is one, and ends the process with
// `status`. Time for which the process is suspended does not count.
class Deadline {
 public:
  Deadline(double seconds, std::string message, int status = 1);

  // Starts the count again.
  void renew() { slices_ = 0; }

 private:
  std::atomic<int64_t> slices_ = 0;
  std::jthread thread_;
};

// For any thread of any rank, which the log is not.
void print_error(const std::string& message);

// False if a stop was requested, which also ends the nap.
bool nap(const std::stop_token& stop, double seconds);

}  // namespace preftune::parallel
