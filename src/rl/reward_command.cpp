#include "rl/reward_command.h"

#include <poll.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "base/ascii.h"
#include "base/files.h"
#include "base/log.h"
#include "base/number_text.h"
#include "base/secrets.h"
#include "base/timer.h"
#include "rl/child_process.h"
#include "rl/error_output.h"

namespace preftune::rl {
namespace {

constexpr size_t kLongestAnswer = 4096;
constexpr size_t kShownBytes = 2000;   // Of a sample.
constexpr double kLongestPoll = 0.25;  // In seconds.
constexpr double kGraceSeconds = 2;
constexpr std::string_view kOneLineEach =
    "It must read a sample, write one line for it, and write anything else to its error output. From a surplus line "
    "on, rewards go to the wrong samples.";

// Rewards go on in fp32, so they must be finite there.
std::optional<double> finite_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const std::optional<double> value = exact_number<double>(text);
  return value && std::abs(*value) <= std::numeric_limits<float>::max() ? value : std::nullopt;
}

// The completion comes last, so both ends are kept.
std::string shortened(std::string_view sample) {
  if (sample.size() <= kShownBytes) return std::string(sample);
  return fmt::format("{} [...] {}", sample.substr(0, kShownBytes / 2), sample.substr(sample.size() - kShownBytes / 2));
}

}  // namespace

// One copy of the program. It has one sample at a time, so a slow sample holds up no other, and a failure is known to
// be that sample's.
class RewardCommand::Worker {
 public:
  explicit Worker(const job::RewardCommandSettings& settings)
      : settings_(settings), process_(settings.command), errors_("reward_command", settings.command) {}

  bool busy() const { return index_.has_value(); }
  double seconds_left() const { return busy() ? settings_.timeout - seconds_spent_ : settings_.timeout; }
  void charge(double seconds) { seconds_spent_ += seconds; }

  void add_streams(std::vector<pollfd>& streams) const {
    streams.push_back({process_.errors(), POLLIN, 0});
    if (busy()) streams.push_back({process_.output(), POLLIN, 0});
    if (busy() && sent_ < line_.size()) streams.push_back({process_.input(), POLLOUT, 0});
  }

  void start(size_t index, const std::string& sample) {
    require(sample.find('\n') == std::string::npos, "a sample is one line");
    refuse_surplus();
    index_ = index;
    line_ = sample + "\n";
    sent_ = 0;
    seconds_spent_ = 0;
  }

  // Moves what the pipes will take or give, and stores the reward if it has come.
  void advance(std::vector<double>& rewards) {
    errors_.add(process_.read_errors());
    if (!busy()) return;
    // Asked before the output is read, so that a last answer is not missed. The end of the output would not do: a child
    // of the program may keep that open.
    const bool has_ended = process_.wait_for_end(0).has_value();
    if (sent_ < line_.size()) sent_ += process_.write(std::string_view(line_).substr(sent_));
    answer_ += process_.read_output();
    if (answer_.find('\n') != std::string::npos || answer_.size() > kLongestAnswer) {
      rewards[*index_] = take_answer();
      index_.reset();
      slowest_answer_ = std::max(slowest_answer_, seconds_spent_);
      refuse_surplus();
    } else if (has_ended || process_.output() < 0) {
      fail(process_.wait_for_end(kGraceSeconds).value_or("closed its output") + " before it answered",
           "It must keep running, and answer every line of its input.");
    } else if (seconds_left() <= 0) {
      fail(fmt::format("gave no answer within {:g} s", settings_.timeout),
           "It must end each answer with a newline and flush its output, as print(reward, flush=True) does in Python. "
           "If it is only slow, raise reward_timeout.");
    }
  }

  void close_input() { process_.close_input(); }

  // For a program that has no sample in hand, and so must be silent.
  void refuse_surplus() {
    answer_ += process_.read_output();
    if (answer_.empty()) return;
    fail(
        fmt::format("wrote \"{}\" {}", quoted(answer_), line_.empty() ? "before the first sample" : "after its answer"),
        kOneLineEach);
  }

  // After a surplus line, the true answer to the last sample is still to come.
  double seconds_for_late_answer() const { return 2 * slowest_answer_; }

  // Its error output is read meanwhile, or a full pipe could keep it from ending.
  void wait_for_end(const Stopwatch& since, double seconds) {
    while (!process_.wait_for_end(0.01) && since.seconds() < seconds) errors_.add(process_.read_errors());
    errors_.add(process_.read_errors());
    errors_.flush();
  }

 private:
  double take_answer() {
    const size_t end = std::min(answer_.find('\n'), answer_.size() - 1) + 1;
    const std::string_view text = trimmed(std::string_view(answer_).substr(0, end));
    const std::optional<double> reward = finite_number(text);
    if (!reward) {
      fail(fmt::format("answered \"{}\", which is not a finite number", quoted(text)),
           "It must write one number for each sample, and anything else to its error output.");
    }
    // A parser of JSON may answer before it has read the line end.
    if (line_.size() - sent_ + process_.unread_input() > 1)
      fail(fmt::format("wrote \"{}\" before it had read the sample", quoted(text)), kOneLineEach);
    answer_.erase(0, end);
    return *reward;
  }

  std::string quoted(std::string_view output) const { return errors_.redacted(trimmed(output)).substr(0, 200); }

  [[noreturn]] void fail(const std::string& fault, std::string_view advice) {
    errors_.add(process_.read_errors());
    errors_.flush();
    const std::string last_lines = errors_.last_lines();
    throw train::RewardError("reward_command `{}` {}. {}{}\n  {}{}", without_secrets(settings_.command), fault, advice,
                             line_.empty() ? "" : "\n  The sample: " + shortened(trimmed(line_)),
                             last_lines.empty() ? "It wrote no error output." : "Its error output ended:", last_lines);
  }

  const job::RewardCommandSettings& settings_;
  ChildProcess process_;
  ErrorOutput errors_;
  std::optional<size_t> index_;  // Of the sample in hand.
  std::string line_;             // The latest sample.
  size_t sent_ = 0;
  std::string answer_;
  double seconds_spent_ = 0;
  double slowest_answer_ = 0;
};

RewardCommand::RewardCommand(job::RewardCommandSettings settings) : settings_(std::move(settings)) {
  require(settings_.workers > 0 && settings_.timeout > 0, "a reward program has workers and a timeout");
  for (int i = 0; i < settings_.workers; ++i) workers_.push_back(std::make_unique<Worker>(settings_));
}

RewardCommand::~RewardCommand() {
  try {
    for (const auto& worker : workers_) worker->close_input();
    const Stopwatch since;
    for (const auto& worker : workers_) worker->wait_for_end(since, kGraceSeconds);
  } catch (const std::exception& failure) {
    log_line(failure.what());
  }
}

void RewardCommand::wait_for_any(double seconds) const {
  std::vector<pollfd> streams;
  for (const auto& worker : workers_) worker->add_streams(streams);
  const auto milliseconds = static_cast<int>(std::ceil(1000 * std::clamp(seconds, 0.0, kLongestPoll)));
  if (poll(streams.data(), streams.size(), milliseconds) < 0 && errno != EINTR) {
    throw Error("poll failed for reward_command: {}", last_system_error());
  }
}

std::vector<double> RewardCommand::distribute(std::span<const std::string> samples) {
  std::vector<double> rewards(samples.size());
  for (size_t next = 0;;) {
    const Stopwatch round;
    double patience = settings_.timeout;
    for (const auto& worker : workers_) {
      worker->advance(rewards);
      if (!worker->busy() && next < samples.size()) {
        worker->start(next, samples[next]);
        ++next;
      }
      patience = std::min(patience, worker->seconds_left());
    }
    if (std::ranges::none_of(workers_, &Worker::busy)) return rewards;
    wait_for_any(patience);
    // A round that took much longer than its poll means that the job was suspended, and the programs with it.
    for (const auto& worker : workers_) worker->charge(std::min(round.seconds(), 2 * kLongestPoll));
  }
}

void RewardCommand::ending_on_failure(const std::function<void()>& work) {
  require(!workers_.empty(), "a reward program that has failed or finished is not asked again");
  try {
    work();
  } catch (...) {
    workers_.clear();
    throw;
  }
}

std::vector<double> RewardCommand::score(std::span<const std::string> samples) {
  std::vector<double> rewards;
  ending_on_failure([&] { rewards = distribute(samples); });
  refuse_surplus();
  return rewards;
}

void RewardCommand::refuse_surplus() {
  ending_on_failure([&] {
    for (const auto& worker : workers_) worker->refuse_surplus();
  });
}

void RewardCommand::finish() {
  ending_on_failure([&] {
    for (const auto& worker : workers_) worker->close_input();
    const Stopwatch since;
    for (const auto& worker : workers_) worker->wait_for_end(since, kGraceSeconds + worker->seconds_for_late_answer());
  });
  refuse_surplus();
  workers_.clear();
}

}  // namespace preftune::rl
