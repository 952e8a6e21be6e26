#include "rl/reward_command.h"

#include <poll.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/ascii.h"
#include "base/files.h"
#include "base/log.h"
#include "base/secrets.h"
#include "base/timer.h"
#include "rl/child_process.h"
#include "rl/error_output.h"
#include "rl/reward_answer.h"

namespace preftune::rl {
namespace {

constexpr size_t kLongestAnswer = 4096;
constexpr size_t kLongestObject = size_t{1} << 22;
constexpr size_t kShownBytes = 2000;   // Of a sample.
constexpr double kLongestPoll = 0.25;  // In seconds.
constexpr double kGraceSeconds = 2;
constexpr std::string_view kOneLineEach =
    "It must read a sample, write one line for it, and write anything else to its error output. From a surplus line "
    "on, rewards go to the wrong samples.";

// The completion comes last, so both ends are kept.
std::string shortened(std::string_view sample) {
  if (sample.size() <= kShownBytes) return std::string(sample);
  return fmt::format("{} [...] {}", sample.substr(0, kShownBytes / 2), sample.substr(sample.size() - kShownBytes / 2));
}

}  // namespace

// One copy of the program. It has one sample or batch at a time, so a slow one holds up no other, and a failure is
// known to be that one's.
class RewardCommand::Worker {
 public:
  Worker(const job::RewardCommandSettings& settings, const std::string& functions)
      : settings_(settings),
        functions_(functions),
        key_(functions.empty() ? "reward_command" : "reward_funcs"),
        process_(settings.command),
        errors_(key_, settings.command) {}

  bool busy() const { return next_ < end_; }
  double seconds_left() const { return busy() ? settings_.timeout - seconds_spent_ : settings_.timeout; }
  void charge(double seconds) { seconds_spent_ += seconds; }

  void add_streams(std::vector<pollfd>& streams) const {
    streams.push_back({process_.errors(), POLLIN, 0});
    if (busy()) streams.push_back({process_.output(), POLLIN, 0});
    if (busy() && sent_ < line_.size()) streams.push_back({process_.input(), POLLOUT, 0});
  }

  void start(size_t first, std::span<const std::string> samples) {
    refuse_surplus();
    next_ = first;
    end_ = first + samples.size();
    line_.clear();
    for (const std::string& sample : samples) {
      require(sample.find('\n') == std::string::npos, "a sample is one line");
      line_ += sample + "\n";
    }
    sent_ = 0;
    seconds_spent_ = 0;
  }

  // Moves what the pipes will take or give, and stores the answers that have come.
  void advance(std::vector<std::string>& answers) {
    errors_.add(process_.read_errors());
    if (!busy()) return;
    // Asked before the output is read, so that a last answer is not missed. The end of the output would not do: a child
    // of the program may keep that open.
    const bool has_ended = process_.wait_for_end(0).has_value();
    if (sent_ < line_.size()) sent_ += process_.write(std::string_view(line_).substr(sent_));
    answer_ += process_.read_output();
    while (busy() && has_answer()) answers[next_++] = take_answer();
    if (!busy()) {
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
  bool is_bridge() const { return !functions_.empty(); }

  bool has_answer() const {
    return answer_.find('\n') != std::string::npos ||
           answer_.size() > (trimmed(answer_).starts_with('{') ? kLongestObject : kLongestAnswer);
  }

  std::string take_answer() {
    const size_t end = std::min(answer_.find('\n'), answer_.size() - 1) + 1;
    std::string text(trimmed(std::string_view(answer_).substr(0, end)));
    const std::optional<RewardAnswer> answer = RewardAnswer::parse(text);
    if (!answer) {
      fail(fmt::format("answered \"{}\", which is not a finite number, null, or an object of those", quoted(text)),
           "It must write one line for each sample, and anything else to its error output.");
    }
    if (!answer->error.empty()) fail_with(fmt::format("{}: {}", key_, errors_.redacted(answer->error)));
    // A parser of JSON may answer before it has read the line end.
    if (line_.size() - sent_ + process_.unread_input() > 1)
      fail(fmt::format("wrote \"{}\" before it had read the sample", quoted(text)), kOneLineEach);
    answer_.erase(0, end);
    return text;
  }

  std::string quoted(std::string_view output) const { return errors_.redacted(trimmed(output)).substr(0, 200); }

  [[noreturn]] void fail(const std::string& fault, std::string_view advice) {
    if (is_bridge()) {
      fail_with(
          fmt::format("the Python process of reward_funcs ({}) {}. Check the functions, the interpreter that the "
                      "key python names, and reward_timeout.",
                      functions_, fault));
    }
    fail_with(fmt::format("reward_command `{}` {}. {}{}", without_secrets(settings_.command), fault, advice,
                          line_.empty() ? "" : "\n  The sample: " + shortened(trimmed(line_))));
  }

  [[noreturn]] void fail_with(const std::string& message) {
    errors_.add(process_.read_errors());
    errors_.flush();
    const std::string last_lines = errors_.last_lines();
    throw train::RewardError("{}\n  {}{}", message,
                             last_lines.empty() ? "It wrote no error output." : "Its error output ended:", last_lines);
  }

  const job::RewardCommandSettings& settings_;
  const std::string& functions_;
  const char* key_;
  ChildProcess process_;
  ErrorOutput errors_;
  size_t next_ = 0;  // The samples in hand that have no answer yet are those from here to `end_`.
  size_t end_ = 0;
  std::string line_;  // The latest sample, or batch.
  size_t sent_ = 0;
  std::string answer_;
  double seconds_spent_ = 0;
  double slowest_answer_ = 0;
};

RewardCommand::RewardCommand(job::RewardCommandSettings settings, std::string functions)
    : settings_(std::move(settings)), functions_(std::move(functions)) {
  require(settings_.workers > 0 && settings_.timeout > 0, "a reward program has workers and a timeout");
  for (int i = 0; i < settings_.workers; ++i) workers_.push_back(std::make_unique<Worker>(settings_, functions_));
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

std::vector<std::string> RewardCommand::distribute(std::span<const std::string> samples, size_t batch) {
  std::vector<std::string> answers(samples.size());
  for (size_t next = 0;;) {
    const Stopwatch round;
    double patience = settings_.timeout;
    for (const auto& worker : workers_) {
      worker->advance(answers);
      if (!worker->busy() && next < samples.size()) {
        const size_t count = std::min(batch, samples.size() - next);
        worker->start(next, samples.subspan(next, count));
        next += count;
      }
      patience = std::min(patience, worker->seconds_left());
    }
    if (std::ranges::none_of(workers_, &Worker::busy)) return answers;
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

std::vector<std::string> RewardCommand::score(std::span<const std::string> samples, size_t batch) {
  std::vector<std::string> answers;
  ending_on_failure([&] { answers = distribute(samples, batch); });
  refuse_surplus();
  return answers;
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
