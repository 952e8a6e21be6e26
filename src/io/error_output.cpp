#include "io/error_output.h"

#include <algorithm>
#include <sstream>

#include "base/log.h"
#include "base/secrets.h"

namespace preftune::io {
namespace {

constexpr size_t kKeptBytes = 2000;
// A shorter value, as in MAX_TOKENS=5, would be found in every other line.
constexpr size_t kShortestSecret = 4;

}  // namespace

ErrorOutput::ErrorOutput(std::string source, std::string_view command)
    : source_(std::move(source)), secrets_(secrets_in(command)) {
  std::erase_if(secrets_, [](const std::string& secret) { return secret.size() < kShortestSecret; });
}

void ErrorOutput::add(std::string_view bytes) {
  const size_t longest_secret = secrets_.empty() ? 0 : secrets_.front().size();
  for (const char letter : bytes) {
    if (letter != '\n') unfinished_ += letter;
    if (letter == '\n') {
      flush();
    } else if (unfinished_.size() >= kKeptBytes + longest_secret) {
      // The end of a long line waits for the rest, since it may be the beginning of a secret.
      const std::string line = without_known_secrets(std::move(unfinished_));
      const size_t shown = line.size() - std::min(line.size(), longest_secret);
      log(std::string_view(line).substr(0, shown));
      unfinished_ = line.substr(shown);
    }
  }
}

void ErrorOutput::flush() {
  if (unfinished_.ends_with('\r')) unfinished_.pop_back();
  log(unfinished_);
  unfinished_.clear();
}

std::string ErrorOutput::without_known_secrets(std::string text) const {
  for (const std::string& secret : secrets_) {
    for (size_t at = text.find(secret); at != std::string::npos; at = text.find(secret, at + kRedacted.size()))
      text.replace(at, secret.size(), kRedacted);
  }
  return text;
}

std::string ErrorOutput::redacted(std::string_view text) const {
  return without_secrets(without_known_secrets(std::string(text)));
}

void ErrorOutput::log(std::string_view line) {
  if (line.empty()) return;
  const std::string shown = redacted(line);
  log_info("{}: {}", source_, shown);
  end_ += shown + "\n";
  while (end_.size() > kKeptBytes && end_.find('\n') + 1 < end_.size()) end_.erase(0, end_.find('\n') + 1);
}

std::string ErrorOutput::last_lines() const {
  std::string text;
  std::istringstream lines(end_);
  for (std::string line; std::getline(lines, line);) text += "\n    " + line;
  return text;
}

}  // namespace preftune::io
