#include "rl/program_process.h"

#include <algorithm>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace preftune::rl {
namespace {

constexpr double kLongestCountedPause = 0.5;  // In seconds, between two calls of pump().

}  // namespace

void ProgramProcess::send(std::string_view line) {
  require(line.find('\n') == std::string_view::npos, "a message is one line");
  unsent_.append(line).push_back('\n');
}

void ProgramProcess::flush() {
  if (sent_ < unsent_.size()) sent_ += process_.write(std::string_view(unsent_).substr(sent_));
  if (sent_ == unsent_.size()) unsent_.erase(0, std::exchange(sent_, 0));
}

void ProgramProcess::pump() {
  silence_ += std::min(std::exchange(since_pump_, {}).seconds(), kLongestCountedPause);
  errors_.add(process_.read_errors());
  // Asked before the output is read, so that a last answer is not missed. The end of the output would not do: a child
  // of the program may keep that open.
  has_ended_ = process_.wait_for_end(0).has_value();
  flush();
  searched_ -= taken_;
  output_.erase(0, std::exchange(taken_, 0));
  output_ += process_.read_output();
}

void ProgramProcess::add_streams(std::vector<pollfd>& streams, bool awaits_output) const {
  streams.push_back({process_.errors(), POLLIN, 0});
  if (awaits_output) streams.push_back({process_.output(), POLLIN, 0});
  if (!unsent_.empty()) streams.push_back({process_.input(), POLLOUT, 0});
}

bool ProgramProcess::has_line() {
  searched_ = std::min(output_.find('\n', searched_), output_.size());
  return searched_ < output_.size();
}

std::string ProgramProcess::take_line() {
  const size_t end = has_line() ? searched_ + 1 : output_.size();
  std::string line(trimmed(output().substr(0, end - taken_)));
  taken_ = searched_ = end;
  return line;
}

std::optional<std::string> ProgramProcess::ending() const {
  if (!has_ended_ && process_.output() >= 0) return std::nullopt;
  return process_.wait_for_end(kGraceSeconds).value_or("closed its output");
}

void ProgramProcess::reset_silence() {
  silence_ = 0;
  since_pump_ = {};
}

void ProgramProcess::close_input() {
  flush();
  unsent_.clear();
  sent_ = 0;
  process_.close_input();
}

// Its error output is read meanwhile, or a full pipe could keep it from ending.
void ProgramProcess::wait_for_end(const Stopwatch& since, double seconds) {
  while (!process_.wait_for_end(0.01) && since.seconds() < seconds) errors_.add(process_.read_errors());
  errors_.add(process_.read_errors());
  errors_.flush();
}

std::string ProgramProcess::quoted(std::string_view text) const { return redacted(trimmed(text)).substr(0, 200); }

std::string ProgramProcess::with_error_output(const std::string& message) {
  errors_.add(process_.read_errors());
  errors_.flush();
  const std::string last_lines = errors_.last_lines();
  return fmt::format("{}\n  {}{}", message,
                     last_lines.empty() ? "It wrote no error output." : "Its error output ended:", last_lines);
}

void wait_for_any(std::vector<pollfd>& streams, double seconds) {
  const auto whole = static_cast<time_t>(seconds);
  const timespec limit{whole, static_cast<int32_t>((seconds - static_cast<double>(whole)) * 1e9)};
  if (ppoll(streams.data(), streams.size(), &limit, nullptr) < 0 && errno != EINTR)
    throw Error("poll failed for a child process: {}", last_system_error());
}

void let_end(const std::vector<ProgramProcess*>& processes) {
  try {
    for (ProgramProcess* process : processes) process->close_input();
    const Stopwatch since;
    for (ProgramProcess* process : processes) process->wait_for_end(since, ProgramProcess::kGraceSeconds);
  } catch (const std::exception& failure) {
    log_line(failure.what());
  }
}

}  // namespace preftune::rl
