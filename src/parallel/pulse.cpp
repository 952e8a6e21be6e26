#include "parallel/pulse.h"

#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/timer.h"

namespace preftune::parallel {
namespace {

namespace fs = std::filesystem;

// Within a second, the idle threads of MPI and CUDA stay below both.
constexpr double kBusySeconds = 0.02;
constexpr int64_t kBusyBytes = 4096;

// It renews a lock file for as long as the job runs, which is no sign that the job gets on.
constexpr std::string_view kPeriodicThread = "output-lock";

enum class Wait : uint8_t { kSleep, kPoll, kLock, kThreads, kFlush, kRead, kWrite, kOpen, kOther };

Wait wait_of(long system_call) {
  switch (system_call) {
    case SYS_nanosleep:
    case SYS_clock_nanosleep:
      return Wait::kSleep;
#ifdef SYS_poll
    case SYS_poll:
    case SYS_select:
#endif
    case SYS_ppoll:
    case SYS_pselect6:
    case SYS_restart_syscall:  // A sleep or a poll that a signal has interrupted.
      return Wait::kPoll;
    case SYS_flock:
      return Wait::kLock;
    case SYS_futex:
      return Wait::kThreads;
    case SYS_fsync:
    case SYS_fdatasync:
    case SYS_sync_file_range:
    case SYS_close:  // NFS flushes here.
      return Wait::kFlush;
    case SYS_read:
    case SYS_readv:
    case SYS_pread64:
      return Wait::kRead;
    case SYS_write:
    case SYS_writev:
    case SYS_pwrite64:
      return Wait::kWrite;
    case SYS_openat:
      return Wait::kOpen;
    default:
      return Wait::kOther;
  }
}

struct Call {
  long number = 0;  // -1 in a page fault.
  std::array<uint64_t, 2> arguments{};
};

// Nothing if the thread can run.
std::optional<Call> call_of(const fs::path& task) {
  Call call;
  std::ifstream file(task / "syscall");
  if (file >> call.number >> std::hex >> call.arguments[0] >> call.arguments[1]) return call;
  return std::nullopt;
}

// Asks nothing of the file's own file system, which may be dead.
std::string file_of(uint64_t descriptor) {
  std::error_code ignored;
  return fs::read_symlink(fmt::format("/proc/self/fd/{}", descriptor), ignored);
}

// The memory is another thread's, and may be gone by now.
std::string text_at(uint64_t address) {
  std::array<char, 256> text{};
  std::ifstream("/proc/self/mem").seekg(static_cast<std::streamoff>(address)).get(text.data(), text.size(), '\0');
  return text.data();
}

Pulse::Reading blocked_in(const Call& call) {
  const auto on_file = [&](const char* verb) { return fmt::format("{} {}", verb, file_of(call.arguments[0])); };
  switch (wait_of(call.number)) {
    case Wait::kFlush:
      return {false, true, on_file("flushing")};
    case Wait::kRead:
      return {false, false, on_file("reading")};
    case Wait::kWrite:
      return {false, false, on_file("writing")};
    case Wait::kOpen:
      return {false, false, "opening " + text_at(call.arguments[1])};
    default:
      return {false, false, call.number < 0 ? "reading a mapped file" : fmt::format("in system call {}", call.number)};
  }
}

double seconds_on(clockid_t clock) {
  timespec time{};
  require(clock_gettime(clock, &time) == 0, "processor time can be read");
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

int64_t bytes_moved(const char* counters) {
  std::string label;
  int64_t read = 0;
  int64_t written = 0;
  std::ifstream(counters) >> label >> read >> label >> written;
  return read + written;
}

}  // namespace

Pulse::Pulse() : thread_(gettid()) {
  require(pthread_getcpuclockid(pthread_self(), &clock_) == 0, "a thread has a clock");
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    struct stat status{};
    if (fstat(stream, &status) == 0 && !S_ISREG(status.st_mode)) standard_streams_.insert(file_of(stream));
  }
}

Pulse::Reading Pulse::take() {
  const double seconds = seconds_on(clock_);
  if (std::exchange(thread_seconds_, seconds) != seconds) return {};
  const std::optional<Call> call = call_of(fmt::format("/proc/self/task/{}", thread_));
  if (!call) return {};
  const Wait wait = wait_of(call->number);
  if (wait == Wait::kSleep || wait == Wait::kPoll || wait == Wait::kLock) return {};
  if (wait == Wait::kThreads) return of_other_threads();
  if ((wait == Wait::kRead || wait == Wait::kWrite) && standard_streams_.contains(file_of(call->arguments[0])))
    return {};
  return blocked_in(*call);
}

Pulse::Reading Pulse::of_other_threads() {
  const double now = now_seconds();
  const double seconds = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - seconds_on(CLOCK_THREAD_CPUTIME_ID);
  const int64_t bytes = bytes_moved("/proc/self/io") - bytes_moved("/proc/thread-self/io");
  const bool busy = seconds - others_seconds_ > kBusySeconds || bytes - others_bytes_ >= kBusyBytes;
  if (busy || now - others_seen_at_ > 1)
    std::tie(others_seen_at_, others_seconds_, others_bytes_) = std::tuple(now, seconds, bytes);
  if (busy) return {};

  Reading reading{false, false, "waiting for another thread"};
  std::error_code failure;
  for (fs::directory_iterator task("/proc/self/task", failure), end; task != end; task.increment(failure)) {
    const std::optional<Call> call = call_of(*task);
    std::string name;
    std::ifstream(task->path() / "comm") >> name;
    if (!call || name == kPeriodicThread) continue;
    const Wait wait = wait_of(call->number);
    if (wait == Wait::kSleep) return {};
    // This thread is reading /proc, and the idle threads of libraries read pipes and sockets.
    const std::string file = wait == Wait::kRead || wait == Wait::kWrite ? file_of(call->arguments[0]) : "";
    const bool on_a_disk = file.starts_with('/') && !file.starts_with("/proc/") && !file.starts_with("/dev/");
    if (!reading.flushing && (wait == Wait::kFlush || wait == Wait::kOpen || on_a_disk)) reading = blocked_in(*call);
  }
  return reading;
}

}  // namespace preftune::parallel
