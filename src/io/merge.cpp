#include "io/merge.h"

#include "base/error.h"
#include "base/log.h"
#include "io/adapter.h"
#include "io/boxes.h"
#include "io/manifest.h"
#include "io/merge_lora.h"
#include "io/model_writer.h"

namespace preftune {
namespace fs = std::filesystem;

bool holds_adapter(const Checkpoint& checkpoint) { return checkpoint.state().model_files.contains(kAdapterConfigFile); }

std::vector<MergeInput> inputs_of(const Checkpoint& checkpoint) {
  std::vector<MergeInput> inputs{{checkpoint.folder(), "the checkpoint"},
                                 {checkpoint.folder() / kModelFilesFolder, "the checkpoint"}};
  const auto& notes = checkpoint.state().notes;
  if (holds_adapter(checkpoint) && notes.contains(kBaseFolderNote)) {
    inputs.push_back({notes.at(kBaseFolderNote), "the base model"});
  }
  return inputs;
}

void merge_checkpoint(const Checkpoint& checkpoint, const fs::path& out, DType dtype) {
  const std::vector<TensorInfo> tensors = checkpoint.tensors(kWeightsSection);
  if (tensors.empty() || !checkpoint.state().model_files.contains(kConfigFile)) {
    throw InputError("{}: holds no model. Merge another checkpoint.", checkpoint.folder().string());
  }
  const CheckpointState& state = checkpoint.state();
  const std::string base = state.notes.contains(kBaseModelNote) ? state.notes.at(kBaseModelNote) : "";
  write_merged(*checkpoint.section(kWeightsSection), tensors, with_base_fingerprint(state.model_files, base),
               inputs_of(checkpoint), out, dtype);
}

void write_merged(TensorSource& weights, const std::vector<TensorInfo>& tensors, const ModelFiles& files,
                  const std::vector<MergeInput>& inputs, const fs::path& out, DType dtype) {
  if (fs::exists(out) && !fs::is_directory(out)) {
    throw InputError("{}: is a file. Give a folder for the merged model.", out.string());
  }
  for (const MergeInput& input : inputs) {
    if (std::error_code absent; fs::equivalent(out, input.folder, absent)) {
      throw InputError("{}: belongs to {}. Give another folder for the merged model.", out.string(), input.owner);
    }
  }
  int64_t total = 0;
  for (const TensorInfo& tensor : tensors) total += whole(tensor).size() * size_of(dtype);

  ModelWriter writer(out, files, tensors, dtype);
  Progress progress("merging", total);
  int64_t done = 0;
  for (const TensorInfo& tensor : tensors) {
    for_each_band(whole(tensor), dtype, [&](const Box& band, const Tensor& values) {
      weights.read(tensor, band, values);
      writer.append(values);
      done += values.bytes();
      progress.update(done, fmt::format("{} of {}", format_bytes(done), format_bytes(total)));
    });
  }
  writer.finish();
}

}  // namespace preftune
