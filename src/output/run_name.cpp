#include "output/run_name.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/number_text.h"
#include "base/paths.h"
#include "checkpoint/run_files.h"
#include "output/train_state.h"

namespace preftune::output {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRunComment = "# This folder's run, by which its checkpoints are known: ";

bool has_job(const RunName& run, const std::string& id, int64_t step) {
  return std::ranges::any_of(run.jobs, [&](const RunName::Job& job) { return job.id == id && step <= job.last_step; });
}

bool is_of_run(const TrainState& state, const RunName& run) {
  return state.started == run.started && has_job(run, state.run_id, state.step);
}

// "ID", or "ID:LAST_STEP".
RunName::Job parse_job(const std::string& word) {
  const size_t colon = word.find(':');
  RunName::Job job{.id = word.substr(0, colon)};
  if (colon != std::string::npos) job.last_step = exact_number<int64_t>(word.substr(colon + 1)).value_or(0);
  return job;
}

}  // namespace

RunName RunName::up_to(const TrainState& resumed, const fs::path& output_dir) {
  std::optional<RunName> run = in(output_dir);
  if (!run || !is_of_run(resumed, *run)) return {resumed.started, {{resumed.run_id, resumed.step}}};
  for (Job& job : run->jobs) job.last_step = std::min(job.last_step, resumed.step);
  return *run;
}

std::optional<RunName> RunName::in(const fs::path& output_dir) {
  if (!is_plain_file(output_dir / checkpoint::kRecipeFile)) return std::nullopt;
  std::ifstream recipe(output_dir / checkpoint::kRecipeFile);
  for (std::string line; std::getline(recipe, line);) {
    if (!line.starts_with(kRunComment)) continue;
    std::istringstream words(line.substr(kRunComment.size()));
    RunName run;
    words >> run.started;
    for (std::string word; words >> word;) run.jobs.push_back(parse_job(word));
    if (!run.jobs.empty()) return run;
  }
  return std::nullopt;
}

std::string RunName::comment() const {
  std::string text = fmt::format("{}{}", kRunComment, started);
  for (const Job& job : jobs)
    text += job.last_step == Job{}.last_step ? " " + job.id : fmt::format(" {}:{}", job.id, job.last_step);
  return text + "\n";
}

bool RunName::owns(const fs::path& checkpoint) const {
  const std::optional<TrainState> state = TrainState::in(checkpoint);
  return state && is_of_run(*state, *this);
}

bool RunName::owns(const hf::ModelRecord& model) const {
  return model.ends_run && has_job(*this, model.job_id, model.step);
}

std::vector<fs::path> RunName::checkpoints_in(const fs::path& output_dir) const {
  std::vector<fs::path> folders = checkpoint::list_our_checkpoints(output_dir);
  std::erase_if(folders, [&](const fs::path& folder) { return !owns(folder); });
  return folders;
}

bool holds_model_of_another_run(const fs::path& output_dir) {
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(output_dir);
  const std::optional<RunName> run = RunName::in(output_dir);
  return record && record->ends_run && run && !run->owns(*record);
}

std::vector<fs::path> checkpoints_to_resume(const fs::path& output_dir) {
  const std::vector<fs::path> all = checkpoint::list_our_checkpoints(output_dir);
  const std::optional<RunName> run = RunName::in(output_dir);
  // A checkpoint whose manifest cannot be read may be the run's, and trying it reports the fault.
  const auto may_be_own = [&](const fs::path& folder) {
    const std::optional<TrainState> state = TrainState::in(folder);
    return !state || is_of_run(*state, *run);
  };
  std::vector<fs::path> own;
  if (run) std::ranges::copy_if(all, std::back_inserter(own), may_be_own);
  return own.empty() ? all : own;
}

}  // namespace preftune::output
