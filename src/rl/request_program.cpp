#include "rl/request_program.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/files/json_lines.h"

namespace preftune::rl {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kLongestLine = size_t{1} << 26;

}  // namespace

RequestProgram::RequestProgram(const job::RewardCommandSettings& settings, ProgramNames names)
    : timeout_(settings.timeout), names_(std::move(names)) {
  for (int i = 0; i < settings.workers; ++i) workers_.push_back(std::make_unique<Worker>(names_.key, settings.command));
}

RequestProgram::~RequestProgram() {
  std::vector<ProgramProcess*> processes;
  processes.reserve(workers_.size());
  for (const auto& worker : workers_) processes.push_back(&worker->process);
  let_end(processes);
}

void RequestProgram::ask(int64_t choice, int64_t id, std::string_view line) {
  Worker& worker = *workers_[choice % workers_.size()];
  if (worker.awaited.empty()) worker.process.reset_silence();
  require(worker.awaited.emplace(id, asked_++).second, "an id has one request at a time");
  worker.process.send(line);
}

bool RequestProgram::busy() const {
  return std::ranges::any_of(
      workers_, [](const auto& worker) { return !worker->awaited.empty() || worker->process.has_unsent(); });
}

void RequestProgram::add_streams(std::vector<pollfd>& streams) const {
  for (const auto& worker : workers_) worker->process.add_streams(streams, !worker->awaited.empty());
}

void RequestProgram::fail(Worker& worker, const std::string& fault) const {
  const auto oldest = std::ranges::min_element(worker.awaited, {}, [](const auto& request) { return request.second; });
  throw RequestError(worker.process.with_error_output(fmt::format("{} {}. {}", names_.subject, fault, names_.advice)),
                     oldest == worker.awaited.end() ? std::nullopt : std::optional(oldest->first));
}

ProgramAnswer RequestProgram::take_answer(Worker& worker) const {
  std::string line = worker.process.take_line();
  Json answer;
  try {
    answer = data::parse_json_line(line);
  } catch (const InputError&) {
    fail(worker, fmt::format("wrote \"{}\", which is not a JSON object", worker.process.quoted(line)));
  }
  const Json id = answer.value("id", Json());
  if (!id.is_number_integer() || worker.awaited.erase(id.get<int64_t>()) == 0)
    fail(worker, fmt::format("wrote \"{}\", whose \"id\" awaits no answer", worker.process.quoted(line)));
  if (const Json error = answer.value("error", Json()); !error.is_null()) {
    const std::string text = worker.process.redacted(error.is_string() ? error.get<std::string>() : error.dump());
    throw RequestError(worker.process.with_error_output(fmt::format("{}: {:.4000}", names_.key, text)),
                       id.get<int64_t>());
  }
  worker.process.reset_silence();
  return {id.get<int64_t>(), std::move(line)};
}

// Requests may wait their turn within a program, so it is not one of them that has a time limit, but the silence.
std::vector<ProgramAnswer> RequestProgram::advance() {
  std::vector<ProgramAnswer> answers;
  for (const auto& worker : workers_) {
    ProgramProcess& process = worker->process;
    process.pump();
    while (process.has_line()) answers.push_back(take_answer(*worker));
    if (process.output().size() > kLongestLine)
      fail(*worker, fmt::format("wrote a line of more than {} MiB", kLongestLine >> 20));
    if (worker->awaited.empty() && !process.has_unsent()) {
      process.reset_silence();
    } else if (const std::optional<std::string> ending = process.ending()) {
      fail(*worker, *ending + " before it answered");
    } else if (process.silence() >= timeout_) {
      fail(*worker, fmt::format("gave no answer within {:g} s", timeout_));
    }
  }
  return answers;
}

}  // namespace preftune::rl
