// A program's error output: passed on to the log a line at a time, with its end kept for a message. The secrets of the
// program's command are taken out, since a traceback or `set -x` may repeat them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace preftune::io {

class ErrorOutput {
 public:
  // `source` opens each line in the log.
  ErrorOutput(std::string source, std::string_view command);

  void add(std::string_view bytes);
  void flush();  // Logs a line that has not ended.

  // The last lines that were logged, each indented and after a line end. Empty if there are none.
  std::string last_lines() const;

  // Any text that the program wrote, as it may be shown.
  std::string redacted(std::string_view text) const;
  // The same, but it leaves other values that look like secrets.
  std::string without_known_secrets(std::string text) const;

 private:
  void log(std::string_view line);

  std::string source_;
  std::vector<std::string> secrets_;  // The longest first.
  std::string unfinished_;
  std::string end_;
};

}  // namespace preftune::io
