#include "rewards/error_output.h"

#include <sstream>

#include "base/log.h"

namespace preftune {
namespace {

constexpr size_t kKeptBytes = 2000;

}  // namespace

void ErrorOutput::add(std::string_view bytes) {
  for (const char letter : bytes) {
    if (letter != '\n') unfinished_ += letter;
    if (letter == '\n' || unfinished_.size() >= kKeptBytes) flush();
  }
  end_ += bytes;
  if (end_.size() <= kKeptBytes) return;
  end_.erase(0, end_.size() - kKeptBytes);
  // The cut may have split a line, and a character.
  if (const size_t first_end = end_.find('\n'); first_end < end_.size() - 1) end_.erase(0, first_end + 1);
}

void ErrorOutput::flush() {
  if (!unfinished_.empty()) log_info("{}: {}", source_, unfinished_);
  unfinished_.clear();
}

std::string ErrorOutput::last_lines() const {
  std::string text;
  std::istringstream lines(end_);
  for (std::string line; std::getline(lines, line);) text += "\n    " + line;
  return text;
}

}  // namespace preftune
