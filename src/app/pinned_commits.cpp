#include "app/pinned_commits.h"

#include "app/run_settings.h"
#include "base/paths.h"
#include "checkpoint/manifest.h"
#include "cli/source_options.h"
#include "data/files/sources.h"
#include "hf/resolve_model.h"
#include "hub/commits.h"
#include "output/run_name.h"

namespace preftune::app {
namespace {

namespace fs = std::filesystem;

// Unset if there is no checkpoint to resume.
std::optional<std::string> commits_to_resume(const job::RunSettings& run) {
  if (run.resume_from_checkpoint.empty()) return std::nullopt;
  std::vector<fs::path> candidates{run.resume_from_checkpoint};
  if (run.resume_from_checkpoint == "auto")
    candidates = is_folder(run.output_dir) ? output::checkpoints_to_resume(run.output_dir) : std::vector<fs::path>{};
  for (const fs::path& folder : candidates) {
    // The trainer reports any damage.
    if (std::optional<checkpoint::Manifest> manifest = checkpoint::intact_manifest(folder))
      return manifest->notes[hub::kHubCommitsNote];
  }
  return std::nullopt;
}

}  // namespace

cli::Options with_pinned_commits(const parallel::World& world, cli::Options options) {
  std::optional<std::string> note;
  world.on_first_rank([&] { note = commits_to_resume(run_settings(options)); });
  if (world.all().max(note ? 1 : 0) > 0) hub::hub_commits().resume(world.all().broadcast_text(note.value_or("")));

  std::string model;
  std::string rows;
  world.on_first_rank([&] {
    if (const std::string name = options.text("model_name_or_path"); !name.empty() && !is_here(name))
      model = hf::resolve_model(name, options.text("model_revision"), hf::ModelParts::kConfig).filename();
    if (options.given("dataset_name")) rows = data::hub_commit_of(cli::training_sources(options).front());
  });
  for (const auto& [name, mine] : {std::pair{"model_revision", model}, {"dataset_revision", rows}}) {
    // dataset_revision also holds for each entry of eval_datasets, and those are other repositories.
    if (name == std::string_view("dataset_revision") && !options.text("eval_datasets").empty()) continue;
    if (const std::string commit = world.all().broadcast_text(mine); !commit.empty())
      options.set(name, commit, "the hub");
  }
  return options;
}

}  // namespace preftune::app
