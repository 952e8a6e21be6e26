#include "merge/merge_target.h"

#include "base/error.h"
#include "base/paths.h"
#include "checkpoint/run_files.h"
#include "hf/model_record.h"
#include "hf/model_weights.h"

namespace preftune::merge {
namespace fs = std::filesystem;
namespace {

void check_spares(const std::vector<MergeInput>& inputs, const fs::path& out) {
  const fs::path resolved = checkpoint::real_path(out);
  if (is_here(resolved) && !is_folder(resolved)) {
    throw InputError("{}: is a file. Give a folder for the merged model.", out.string());
  }
  for (const MergeInput& input : inputs) {
    const std::optional<fs::path> endangered = checkpoint::endangered_by(input.folder, out);
    // A merge leaves checkpoints alone, so it may write to the folder that holds them.
    std::error_code absent;
    if (!endangered || (*endangered == input.folder && !fs::equivalent(resolved, input.folder, absent))) continue;
    throw InputError("{}: belongs to {}. Give another folder for the merged model.", out.string(), input.owner);
  }
  checkpoint::check_is_outside_checkpoints(out, "the merged model");
}

}  // namespace

MergeTarget::MergeTarget(const fs::path& folder, const std::vector<MergeInput>& inputs, bool overwrites)
    : folder_(folder) {
  check_spares(inputs, folder);
  lock_.emplace(folder);
  if (hf::holds_model_weights(folder) && !overwrites) {
    throw InputError("{} already holds a model. Choose another folder, or add --overwrite_output_dir.",
                     folder.string());
  }
  for (const MergeInput& input : inputs) sources_[fs::absolute(input.folder)] = hf::folder_stamp(input.folder);
}

}  // namespace preftune::merge
