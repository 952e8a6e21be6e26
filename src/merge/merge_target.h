// The folder that a merge writes to.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/folder_lock.h"

namespace preftune::merge {

// A folder that a merge reads, and so must not write to.
struct MergeInput {
  std::filesystem::path folder;
  std::string_view owner;  // "the checkpoint"
};

// Keeps other merges and runs out of the folder, from before it is looked at until the model is whole.
class MergeTarget {
 public:
  // Throws InputError if writing to `folder` would replace one of the inputs or spoil a checkpoint, or if it holds a
  // model and `overwrites` is false.
  MergeTarget(const std::filesystem::path& folder, const std::vector<MergeInput>& inputs, bool overwrites);

  const std::filesystem::path& folder() const { return folder_; }
  // For ModelRecord::sources.
  const std::map<std::string, std::string>& sources() const { return sources_; }

 private:
  std::filesystem::path folder_;
  std::optional<io::FolderLock> lock_;
  std::map<std::string, std::string> sources_;
};

}  // namespace preftune::merge
