#include "parallel/deadline.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>
#include "base/printable.h"

namespace preftune::parallel {
namespace {

constexpr double kSlice = 0.25;
// The launcher ends all ranks as soon as one has left, and the others may have the same to report.
constexpr std::chrono::seconds kTimeToPrint{1};

}  // namespace

Deadline::Deadline(double seconds, std::string message, int status)
    : thread_([this, seconds, status, message = std::move(message)](const std::stop_token& stop) {
        while (kSlice * static_cast<double>(slices_++) < seconds) {
          if (!nap(stop, kSlice)) return;
        }
        if (message.empty()) _exit(status);
        const std::jthread printer(print_error, message);  // The log's disk may be what hangs.
        std::this_thread::sleep_for(kTimeToPrint);
        _exit(status);
      }) {}

void print_error(const std::string& message) {
  // A terminal may show a progress bar. Another thread may hold the lock of `stderr`.
  const std::string line = (isatty(STDERR_FILENO) != 0 ? "\nerror: " : "error: ") + printable(message) + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

bool nap(const std::stop_token& stop, double seconds) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds), [] { return false; });
  return !stop.stop_requested();
}

}  // namespace preftune::parallel
