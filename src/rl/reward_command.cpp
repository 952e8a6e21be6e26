#include "rl/reward_command.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/ascii.h"
#include "base/secrets.h"
#include "rl/reward_answer.h"

namespace preftune::rl {
namespace {

constexpr size_t kLongestAnswer = 4096;
constexpr size_t kLongestObject = size_t{1} << 22;
constexpr size_t kShownBytes = 2000;  // Of a sample.
constexpr std::string_view kOneLineEach =
    "It must read a sample, write one line for it, and write anything else to its error output. From a surplus line "
    "on, rewards go to the wrong samples.";

// The completion comes last, so both ends are kept.
std::string shortened(std::string_view sample) {
  if (sample.size() <= kShownBytes) return std::string(sample);
  return fmt::format("{} [...] {}", sample.substr(0, kShownBytes / 2), sample.substr(sample.size() - kShownBytes / 2));
}

}  // namespace

// One copy of the program. It has one sample at a time, so a slow one holds up no other, and a failure is known to be
// that one's.
class RewardCommand::Worker {
 public:
  explicit Worker(const job::RewardCommandSettings& settings)
      : process("reward_command", settings.command), settings_(settings) {}

  bool busy() const { return number_.has_value(); }

  void start(ProgramAnswer sample) {
    refuse_surplus();
    number_ = sample.number;
    sample_ = std::move(sample.line);
    process.send(*sample_);
    process.reset_silence();
    process.flush();
  }

  std::optional<ProgramAnswer> advance() {
    process.pump();
    if (!busy()) return std::nullopt;
    if (has_answer()) {
      slowest_answer_ = std::max(slowest_answer_, process.silence());
      ProgramAnswer answer{*std::exchange(number_, std::nullopt), take_answer()};
      refuse_surplus();
      return answer;
    }
    if (const std::optional<std::string> ending = process.ending())
      fail(*ending + " before it answered", "It must keep running, and answer every line of its input.");
    if (process.silence() >= settings_.timeout) {
      fail(fmt::format("gave no answer within {:g} s", settings_.timeout),
           "It must end each answer with a newline and flush its output, as print(reward, flush=True) does in Python. "
           "If it is only slow, raise reward_timeout.");
    }
    return std::nullopt;
  }

  // For a program that has no sample in hand, and so must be silent.
  void refuse_surplus() {
    process.pump();
    if (process.output().empty()) return;
    fail(fmt::format("wrote \"{}\" {}", process.quoted(process.output()),
                     sample_ ? "after its answer" : "before the first sample"),
         kOneLineEach);
  }

  // After a surplus line, the true answer to the last sample is still to come.
  double seconds_for_late_answer() const { return 2 * slowest_answer_; }

  ProgramProcess process;

 private:
  bool has_answer() {
    const std::string_view output = process.output();
    return process.has_line() || output.size() > (trimmed(output).starts_with('{') ? kLongestObject : kLongestAnswer);
  }

  std::string take_answer() {
    std::string text = process.take_line();
    if (!RewardAnswer::parse(text)) {
      fail(fmt::format("answered \"{}\", which is not a finite number, null, or an object of those",
                       process.quoted(text)),
           "It must write one line for each sample, and anything else to its error output.");
    }
    // A parser of JSON may answer before it has read the line end.
    if (process.unread_input() > 1)
      fail(fmt::format("wrote \"{}\" before it had read the sample", process.quoted(text)), kOneLineEach);
    return text;
  }

  [[noreturn]] void fail(const std::string& fault, std::string_view advice) {
    throw train::RewardError("{}", process.with_error_output(fmt::format(
                                       "reward_command `{}` {}. {}{}", without_secrets(settings_.command), fault,
                                       advice, sample_ ? "\n  The sample: " + shortened(*sample_) : "")));
  }

  const job::RewardCommandSettings& settings_;
  std::optional<int64_t> number_;      // Of the sample in hand.
  std::optional<std::string> sample_;  // The latest.
  double slowest_answer_ = 0;
};

RewardCommand::RewardCommand(job::RewardCommandSettings settings) : settings_(std::move(settings)) {
  require(settings_.workers > 0 && settings_.timeout > 0, "a reward program has workers and a timeout");
  for (int i = 0; i < settings_.workers; ++i) workers_.push_back(std::make_unique<Worker>(settings_));
}

RewardCommand::~RewardCommand() {
  std::vector<ProgramProcess*> processes;
  processes.reserve(workers_.size());
  for (const auto& worker : workers_) processes.push_back(&worker->process);
  let_end(processes);
}

bool RewardCommand::busy() const { return !queue_.empty() || std::ranges::any_of(workers_, &Worker::busy); }

std::vector<ProgramAnswer> RewardCommand::advance() {
  std::vector<ProgramAnswer> answers;
  for (const auto& worker : workers_) {
    if (std::optional<ProgramAnswer> answer = worker->advance()) answers.push_back(std::move(*answer));
    if (worker->busy() || queue_.empty()) continue;
    worker->start(std::move(queue_.front()));
    queue_.pop_front();
  }
  return answers;
}

void RewardCommand::add_streams(std::vector<pollfd>& streams) const {
  for (const auto& worker : workers_) worker->process.add_streams(streams, worker->busy());
}

void RewardCommand::refuse_surplus() {
  for (const auto& worker : workers_) worker->refuse_surplus();
}

void RewardCommand::finish() {
  for (const auto& worker : workers_) worker->process.close_input();
  const Stopwatch since;
  for (const auto& worker : workers_)
    worker->process.wait_for_end(since, ProgramProcess::kGraceSeconds + worker->seconds_for_late_answer());
  refuse_surplus();
  workers_.clear();
}

}  // namespace preftune::rl
