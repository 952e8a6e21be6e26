// A program's error output: passed on to the log a line at a time, with its end kept for a message.
#pragma once

#include <string>
#include <string_view>

namespace preftune {

class ErrorOutput {
 public:
  // `source` opens each line in the log.
  explicit ErrorOutput(std::string source) : source_(std::move(source)) {}

  void add(std::string_view bytes);
  void flush();  // Logs a line that has not ended.

  // The last lines, each indented and after a line end. Empty if there are none.
  std::string last_lines() const;

 private:
  std::string source_;
  std::string unfinished_;
  std::string end_;
};

}  // namespace preftune
