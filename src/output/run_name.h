// Tells the run that an output folder belongs to from others, whose checkpoints a user may have copied into it. A run
// has its name in each checkpoint, and in a comment of recipe.yaml.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace preftune::output {

struct RunName {
  // What the folder's recipe.yaml says, even if it has been edited.
  static std::optional<RunName> in(const std::filesystem::path& output_dir);
  std::string comment() const;

  // False if the manifest is too damaged to tell.
  bool owns(const std::filesystem::path& checkpoint) const;
  // Those of list_our_checkpoints() that it owns.
  std::vector<std::filesystem::path> checkpoints_in(const std::filesystem::path& output_dir) const;

  int64_t started = 0;  // As in TrainState.
  std::string id;
};

// What `auto` tries, newest first. Another run's checkpoints count only if the folder's own run has none.
std::vector<std::filesystem::path> checkpoints_to_resume(const std::filesystem::path& output_dir);

}  // namespace preftune::output
