#include "output/run_name.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/paths.h"
#include "checkpoint/run_files.h"
#include "output/train_state.h"

namespace preftune::output {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRunComment = "# This folder's run, by which its checkpoints are known: ";

// The first release's checkpoints have no id.
bool is_of_run(const TrainState& state, const RunName& run) {
  return state.started == run.started && (state.run_id.empty() || state.run_id == run.id);
}

}  // namespace

std::optional<RunName> RunName::in(const fs::path& output_dir) {
  if (!is_plain_file(output_dir / checkpoint::kRecipeFile)) return std::nullopt;
  std::ifstream recipe(output_dir / checkpoint::kRecipeFile);
  for (std::string line; std::getline(recipe, line);) {
    if (!line.starts_with(kRunComment)) continue;
    std::istringstream words(line.substr(kRunComment.size()));
    if (RunName run; words >> run.started >> run.id) return run;
  }
  return std::nullopt;
}

std::string RunName::comment() const { return fmt::format("{}{} {}\n", kRunComment, started, id); }

bool RunName::owns(const fs::path& checkpoint) const {
  const std::optional<TrainState> state = TrainState::in(checkpoint);
  return state && is_of_run(*state, *this);
}

std::vector<fs::path> RunName::checkpoints_in(const fs::path& output_dir) const {
  std::vector<fs::path> folders = checkpoint::list_our_checkpoints(output_dir);
  std::erase_if(folders, [&](const fs::path& folder) { return !owns(folder); });
  return folders;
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
