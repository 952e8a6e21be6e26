// One running copy of a user's program that reads and writes lines. No method blocks, unless it takes seconds.
#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/timer.h"
#include "io/child_process.h"
#include "io/error_output.h"

namespace preftune::rl {

// A line that a program has written, and the number of what it answers.
struct ProgramAnswer {
  int64_t number = 0;
  std::string line;
};

class ProgramProcess {
 public:
  static constexpr double kGraceSeconds = 2;  // For a program to end by itself.

  // `key` is the option that the log names it by.
  ProgramProcess(const std::string& key, const std::string& command) : process_(command), errors_(key, command) {}

  void send(std::string_view line);
  void flush();  // As far as the pipe takes it.
  bool has_unsent() const { return !unsent_.empty(); }
  size_t unread_input() const { return unsent_.size() - sent_ + process_.unread_input(); }

  // Moves what the pipes will take or give, and logs the error output.
  void pump();
  void add_streams(std::vector<pollfd>& streams, bool awaits_output) const;

  // What it has written, and has not been taken.
  std::string_view output() const { return std::string_view(output_).substr(taken_); }
  bool has_line();
  // Without the spaces around it. If no line has ended, all the output.
  std::string take_line();

  // Such as "ended with status 3", if the last pump() found that no more output will come.
  std::optional<std::string> ending() const;

  // The time since reset_silence(), without any for which the job, and the program with it, was suspended.
  double silence() const { return silence_; }
  void reset_silence();

  void close_input();
  void wait_for_end(const Stopwatch& since, double seconds);

  // Text of the program's as a message may show it: without secrets, and if quoted, short.
  std::string redacted(std::string_view text) const { return errors_.redacted(text); }
  std::string quoted(std::string_view text) const;
  // The message, followed by the end of the error output.
  std::string with_error_output(const std::string& message);

 private:
  io::ChildProcess process_;
  io::ErrorOutput errors_;
  std::string unsent_;
  size_t sent_ = 0;  // Of `unsent_`.
  std::string output_;
  size_t taken_ = 0;     // Of `output_`.
  size_t searched_ = 0;  // `output_` has no line end from `taken_` up to here.
  bool has_ended_ = false;
  double silence_ = 0;
  Stopwatch since_pump_;
};

// Until a stream is ready, or a signal comes, or the time is over.
void wait_for_any(std::vector<pollfd>& streams, double seconds);

// Closes their input, and gives them a moment to end by themselves. It is for destructors, and does not throw.
void let_end(const std::vector<ProgramProcess*>& processes);

}  // namespace preftune::rl
