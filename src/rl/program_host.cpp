#include "rl/program_host.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/secrets.h"
#include "rl/python_bridge.h"

namespace preftune::rl {
namespace {

using Json = nlohmann::ordered_json;

// A batch waits for its slowest sample, so only small ones are rewarded while others are being sampled.
constexpr int64_t kMostSamplesInBatch = 32;
// Episodes have the ids from 0 up, and the bridge's other requests those below.
constexpr int64_t kStartId = -1;
constexpr int64_t kFirstBatchId = -2;

std::unique_ptr<RequestProgram> start_environment(const job::OnlineSettings& settings) {
  job::RewardCommandSettings program = settings.rewards.program;
  program.command = settings.environment.command;
  return std::make_unique<RequestProgram>(
      program,
      ProgramNames{"environment_command", fmt::format("environment_command `{}`", without_secrets(program.command)),
                   "It must keep running, answer each reset and each step with one line of JSON that has the same id, "
                   "flush its output, and write anything else to its error output. If it is only slow, raise "
                   "reward_timeout."});
}

}  // namespace

ProgramHost::ProgramHost(const job::OnlineSettings& settings) : settings_(settings) {
  if (!settings.rewards.program.command.empty()) command_.emplace(settings.rewards.program);
  if (!settings.environment.command.empty()) environment_ = start_environment(settings);
  if (settings.rewards.functions.paths.empty() && !settings.environment.is_python()) return;
  bridge_ = start_bridge(settings.rewards, settings.environment);
  import_functions();
}

void ProgramHost::import_functions() {
  for (int worker = 0; worker < settings_.rewards.program.workers; ++worker)
    bridge_->ask(worker, kStartId, Json{{"id", kStartId}, {"type", "start"}}.dump());
  while (bridge_->busy()) {
    std::vector<pollfd> streams;
    bridge_->add_streams(streams);
    wait_for_any(streams, 0.1);
    for (const ProgramAnswer& answer : bridge_->advance())
      function_names_ = Json::parse(answer.line).at("rewards").get<std::vector<std::string>>();
  }
}

void ProgramHost::begin(Share share) {
  share_ = std::move(share);
  const int64_t groups = std::ssize(share_.owners) / share_.group;
  const int64_t for_worker = ceil_div(groups, settings_.rewards.program.workers);
  batch_size_ = share_.group * std::max<int64_t>(1, std::min(for_worker, kMostSamplesInBatch / share_.group));
  places_.clear();
  batches_.clear();
  next_source_ = 0;
  for (int64_t place = 0; const auto& [number, owner] : share_.owners) {
    if (place % batch_size_ == 0) batches_.emplace_back();
    batches_.back().numbers.push_back(number);
    ++batches_.back().missing;
    ++sources_[owner].left;
    places_[number] = place++;
  }
}

// The bridge shows its environments to the reward functions, so an episode goes to the process that gets its batch.
int64_t ProgramHost::worker_of(int64_t number) const {
  return places_.at(number) / (environment_ ? share_.group : batch_size_);
}

void ProgramHost::ask_environment(int64_t number, std::string_view line) {
  environment().ask(worker_of(number), share_.first_id + number, line);
}

void ProgramHost::finished(int64_t number, RewardLines sample) {
  if (settings_.environment.is_set())
    environment().tell(worker_of(number), Json{{"id", share_.first_id + number}, {"type", "close"}}.dump());
  samples_[number] = std::move(sample);
  sources_.at(share_.owners.at(number)).arrived.push_back(number);
  pass_on_in_turn();
}

// One sample of each rank in turn, however their arrivals were interleaved.
void ProgramHost::pass_on_in_turn() {
  while (!sources_.empty()) {
    auto next = sources_.lower_bound(next_source_);
    if (next == sources_.end()) next = sources_.begin();
    Source& source = next->second;
    if (source.arrived.empty()) return;
    pass_on(source.arrived.front());
    source.arrived.pop_front();
    next_source_ = next->first + 1;
    if (--source.left == 0) sources_.erase(next);
  }
}

void ProgramHost::pass_on(int64_t number) {
  if (command_) command_->submit(number, std::move(samples_.at(number).command));
  const int64_t index = places_.at(number) / batch_size_;
  Batch& batch = batches_[index];
  if (--batch.missing > 0) return;
  std::vector<std::string> samples;
  std::vector<int64_t> episodes;
  for (const int64_t one : batch.numbers) {
    samples.push_back(std::move(samples_.extract(one).mapped().functions));
    episodes.push_back(share_.first_id + one);
  }
  if (!bridge_) return;
  const TrainerState& state = share_.state;
  Json request{{"id", kFirstBatchId - index},
               {"type", "reward"},
               {"trainer_state",
                {{"global_step", state.global_step},
                 {"max_steps", state.max_steps},
                 {"epoch", state.epoch},
                 {"num_input_tokens_seen", state.num_input_tokens_seen}}}};
  if (settings_.environment.is_python()) request["episodes"] = episodes;
  std::string line = request.dump();
  line.insert(line.size() - 1, fmt::format(R"(,"samples":[{}])", fmt::join(samples, ",")));
  bridge_->ask(index, kFirstBatchId - index, line);
}

void ProgramHost::take_batch_answer(const ProgramAnswer& answer) {
  const std::vector<int64_t>& numbers = batches_.at(kFirstBatchId - answer.number).numbers;
  const Json answers = Json::parse(answer.line).at("answers");
  for (size_t i = 0; i < numbers.size(); ++i) rewards_[numbers[i]].functions = answers.at(i).dump();
}

std::vector<ProgramAnswer> ProgramHost::advance() {
  if (command_) {
    for (ProgramAnswer& answer : command_->advance()) rewards_[answer.number].command = std::move(answer.line);
  }
  std::vector<ProgramAnswer> for_episodes;
  try {
    for (RequestProgram* program : {environment_.get(), bridge_.get()}) {
      if (program == nullptr) continue;
      for (ProgramAnswer& answer : program->advance()) {
        if (answer.number < 0) {
          take_batch_answer(answer);
        } else {
          for_episodes.push_back({answer.number - share_.first_id, std::move(answer.line)});
        }
      }
    }
  } catch (RequestError& failure) {
    failure.id = failure.id >= 0 ? std::optional(*failure.id - share_.first_id) : std::nullopt;
    throw;
  }
  return for_episodes;
}

void ProgramHost::wait(double seconds) const {
  std::vector<pollfd> streams;
  if (command_) command_->add_streams(streams);
  if (environment_) environment_->add_streams(streams);
  if (bridge_) bridge_->add_streams(streams);
  wait_for_any(streams, seconds);
}

bool ProgramHost::busy() const {
  return !sources_.empty() || (command_ && command_->busy()) || (environment_ && environment_->busy()) ||
         (bridge_ && bridge_->busy());
}

void ProgramHost::refuse_surplus() {
  if (command_) command_->refuse_surplus();
}

void ProgramHost::finish() {
  if (command_) command_->finish();
  environment_.reset();
  bridge_.reset();
}

}  // namespace preftune::rl
