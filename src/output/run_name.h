// Tells the run that an output folder belongs to from others, whose checkpoints or model a user may have put into it.
// Each job draws an id, which all that it saves carries, and a comment of recipe.yaml lists the jobs of the folder's
// run. So a folder and its copy are two runs from the step at which they part.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "hf/model_record.h"

namespace preftune::output {

struct TrainState;

struct RunName {
  struct Job {
    std::string id;  // Empty for the first release.
    // Where a later job took over. What it saved beyond that, perhaps in a copy of the folder, is another run's.
    int64_t last_step = std::numeric_limits<int64_t>::max();
  };

  // The run that goes on from a checkpoint in `output_dir`: the folder's if that owns it, and else a new one.
  static RunName up_to(const TrainState& resumed, const std::filesystem::path& output_dir);
  // What the folder's recipe.yaml says, even if it has been edited.
  static std::optional<RunName> in(const std::filesystem::path& output_dir);
  std::string comment() const;

  // False if the manifest is too damaged to tell.
  bool owns(const std::filesystem::path& checkpoint) const;
  bool owns(const hf::ModelRecord& model) const;
  // Those of list_our_checkpoints() that it owns.
  std::vector<std::filesystem::path> checkpoints_in(const std::filesystem::path& output_dir) const;

  int64_t started = 0;  // As in TrainState.
  std::vector<Job> jobs;
};

// Whether a run has left its model here, and recipe.yaml names another run.
bool holds_model_of_another_run(const std::filesystem::path& output_dir);

// What `auto` tries, newest first. Another run's checkpoints count only if the folder's own run has none.
std::vector<std::filesystem::path> checkpoints_to_resume(const std::filesystem::path& output_dir);

}  // namespace preftune::output
