// Messages for people. They go to standard error, so that standard output can hold JSON alone.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace preftune::inline base {

// All ranks but the first are muted, so a message that every rank reaches is printed once.
void mute_log(bool muted);
bool log_is_muted();

void log_line(std::string_view line);

template <class... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void log_warning(fmt::format_string<Args...> format, Args&&... args) {
  log_line("warning: " + fmt::format(format, std::forward<Args>(args)...));
}

// Shows how far a long task is: a bar that redraws on a terminal, and a plain line now and then in a log.
class Progress {
 public:
  // `done` is where the task starts, if it is resumed.
  Progress(std::string task, int64_t total, int64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // `status` says where the task stands in its own units. An `important` update always reaches a log.
  void update(int64_t done, std::string_view status, bool important = false);

 private:
  std::string task_;
  int64_t total_;
  int64_t first_;
  double started_;
  double last_shown_;
};

std::string format_bytes(int64_t bytes);      // "1.5 GiB"
std::string format_count(int64_t count);      // "12,345"
std::string format_duration(double seconds);  // "1:02:03"

}  // namespace preftune::inline base
