#include "rl/programs.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "data/row_bytes.h"

namespace preftune::rl {
namespace {

// In seconds. Between two moments a rank shows the others that it lives. MPI has nothing that poll() could wait for.
constexpr double kMoment = 2e-3;
constexpr double kNap = 2e-4;

}  // namespace

struct Programs::Letter {
  enum class Kind : uint8_t { kRequest, kAnswer, kFinished, kFault };

  Kind kind{};
  int64_t number = 0;
  std::string line;  // To or from the environment.
  RewardLines sample;
};

bool Programs::are_needed(const job::OnlineSettings& settings) {
  return !settings.rewards.program.command.empty() || !settings.rewards.functions.paths.empty() ||
         settings.environment.is_set();
}

Programs::Programs(const runtime::Runtime& runtime, const job::OnlineSettings& settings, const RewardSamples& samples,
                   std::function<TrainerState()> state)
    : world_(runtime.world()),
      mesh_(runtime.mesh()),
      settings_(settings),
      samples_(samples),
      state_(std::move(state)),
      mailbox_(mesh_.all) {
  const auto host = static_cast<int>(-world_.node().max(-(leads() ? world_.rank() : world_.size())));
  std::vector<int> of_ranks(world_.size());
  world_.all().all_gather(std::as_writable_bytes(std::span(of_ranks)), std::as_bytes(std::span(&host, 1)));
  for (int data_rank = 0; data_rank < mesh_.sampling.size(); ++data_rank)
    hosts_.push_back(of_ranks[rank_of(data_rank)]);
  on_hosts([&] { function_names_ = host_.emplace(settings_).function_names(); });
  data::from_bytes(world_.all().broadcast_text(data::to_bytes(function_names_)), function_names_);
}

// The other ranks wait with no time limit, because a program has its own.
void Programs::on_hosts(const std::function<void()>& work) {
  std::string fault;
  world_.run_and_agree([&] {
    try {
      if (std::ranges::count(hosts_, world_.rank()) > 0) work();
    } catch (const train::RewardError& failure) {
      fault = failure.what();
      host_.reset();
    }
  });
  if (world_.all().max(fault.empty() ? 0 : 1) == 0) return;
  for (const std::string& one : world_.all().all_gather_text(fault)) {
    if (!one.empty()) throw train::RewardError("{}", one);
  }
}

void Programs::refuse_surplus() {
  if (!settings_.rewards.program.command.empty()) on_hosts([&] { host_.value().refuse_surplus(); });
}

void Programs::finish() {
  on_hosts([&] { host_.value().finish(); });
}

void Programs::begin(std::vector<int> data_ranks, int64_t group) {
  first_id_ += std::ssize(data_ranks_);
  data_ranks_ = std::move(data_ranks);
  group_ = group;
  if (!host_) return;
  ProgramHost::Share share{.first_id = first_id_, .group = group, .state = state_()};
  for (int64_t number = 0; number < std::ssize(data_ranks_); ++number) {
    if (host_of(number) == world_.rank()) share.owners[number] = rank_of(data_ranks_[number]);
  }
  host_->begin(std::move(share));
}

void Programs::send(int to, const Letter& letter) {
  mailbox_.send(to, data::to_bytes(letter.kind, letter.number, letter.line, letter.sample));
}

void Programs::ask_environment(int64_t number, std::string line) {
  if (leads()) send(host_of(number), {Letter::Kind::kRequest, number, std::move(line)});
}

void Programs::finished(const data::Example& row, const data::Completion& sample) {
  if (!leads()) return;
  const int64_t number = sample.rollout.value().number;
  Letter letter{Letter::Kind::kFinished, number};
  if (!settings_.rewards.program.command.empty()) letter.sample.command = samples_.for_command(row, sample);
  if (!settings_.rewards.functions.paths.empty() || settings_.environment.is_python())
    letter.sample.functions = samples_.for_functions(row, sample);
  send(host_of(number), letter);
}

void Programs::fail(Fault fault) {
  has_failed_ = true;
  if (leads()) report(std::move(fault));
}

// The others stop their episodes, and wait for no more answers.
void Programs::report(Fault fault) {
  if (own_fault_.message.empty()) own_fault_ = std::move(fault);
  if (std::exchange(knows_of_fault_, true)) return;
  for (int data_rank = 0; data_rank < mesh_.sampling.size(); ++data_rank)
    send(rank_of(data_rank), {Letter::Kind::kFault});
}

void Programs::take(Letter letter) {
  knows_of_fault_ |= letter.kind == Letter::Kind::kFault;
  if (knows_of_fault_) return;
  if (letter.kind == Letter::Kind::kAnswer) {
    answers_[letter.number] = std::move(letter.line);
  } else if (letter.kind == Letter::Kind::kRequest) {
    host_.value().ask_environment(letter.number, letter.line);
  } else {
    host_.value().finished(letter.number, std::move(letter.sample));
  }
}

void Programs::take_letters() {
  while (const std::optional<parallel::Mailbox::Letter> bytes = mailbox_.receive()) {
    Letter letter;
    data::from_bytes(bytes->text, letter.kind, letter.number, letter.line, letter.sample);
    take(std::move(letter));
  }
}

void Programs::advance() {
  if (!leads()) return;
  take_letters();
  if (!host_ || knows_of_fault_) return;
  try {
    for (ProgramAnswer& answer : host_->advance())
      send(rank_of(data_ranks_[answer.number]), {Letter::Kind::kAnswer, answer.number, std::move(answer.line)});
  } catch (const RequestError& failure) {
    report({failure.what(), failure.id.value_or(-1)});
  } catch (const train::RewardError& failure) {
    report({failure.what()});
  }
  take_letters();
}

void Programs::advance_for_a_moment(const std::function<bool()>& is_enough) {
  const Stopwatch watch;
  for (advance(); !is_enough() && watch.seconds() < kMoment; advance()) {
    const double seconds = mesh_.sampling.size() == 1 ? kMoment : kNap;
    if (host_ && !knows_of_fault_) {
      host_->wait(seconds);
    } else {
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    }
  }
}

std::optional<std::vector<std::string>> Programs::take_answers(std::span<const int64_t> numbers) {
  const auto has_all = [&] {
    return std::ranges::all_of(numbers, [&](int64_t one) { return answers_.contains(one); });
  };
  advance_for_a_moment([&] { return knows_of_fault_ || has_all(); });
  bool failed = knows_of_fault_;
  std::vector<std::string> lines;
  if (leads() && has_all()) {
    for (const int64_t number : numbers) lines.push_back(std::move(answers_.extract(number).mapped()));
  }
  data::from_bytes(mesh_.tensor.host().broadcast_text(data::to_bytes(failed, lines)), failed, lines);
  has_failed_ |= failed;
  return !failed && lines.size() == numbers.size() ? std::optional(std::move(lines)) : std::nullopt;
}

std::string Programs::redacted(std::string_view text) const {
  const job::EnvironmentSettings& environment = settings_.environment;
  return io::ErrorOutput("", environment.is_python() ? settings_.rewards.functions.python : environment.command)
      .without_known_secrets(std::string(text));
}

generate::Pace::Work Programs::work() const {
  return {.other = host_ && !knows_of_fault_ && host_->busy() ? 1 : 0, .letters = mailbox_.balance()};
}

Programs::Fault Programs::end() {
  mailbox_.settle();
  std::map<int64_t, RewardLines> served = host_ ? host_->take_rewards() : std::map<int64_t, RewardLines>{};
  rewards_.assign(data_ranks_.size(), {});
  for (const std::string& bytes :
       world_.all().all_gather_text(data::to_bytes(own_fault_.message, own_fault_.episode, served))) {
    Fault fault;
    data::from_bytes(bytes, fault.message, fault.episode, served);
    if (!fault.message.empty()) return fault;
    for (auto& [number, lines] : served) rewards_[number] = std::move(lines);
  }
  return {};
}

}  // namespace preftune::rl
