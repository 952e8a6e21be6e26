#include "merge/merge.h"

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/manifest.h"
#include "hf/adapter.h"
#include "hf/fingerprint.h"
#include "hf/model_config.h"
#include "hf/model_writer.h"
#include "hf/resolve_model.h"
#include "hf/rounding_loss.h"
#include "merge/merge_lora.h"
#include "tensor/boxes.h"

namespace preftune::merge {
namespace fs = std::filesystem;
namespace {

DType merged_dtype(const checkpoint::CheckpointState& state, std::optional<DType> asked) {
  const auto origin = state.notes.find(kDtypeOriginNote);
  if (asked || (origin != state.notes.end() && origin->second == kDtypeWasAsked)) {
    hf::announce_rounding(asked.value_or(state.save_dtype));
    return asked.value_or(state.save_dtype);
  }
  if (origin != state.notes.end()) {
    if (origin->second != name_of(state.save_dtype)) hf::announce_widening(dtype_named(origin->second));
    return state.save_dtype;
  }
  if (state.save_dtype != DType::kFp32) {
    log_info("the weights are written in fp32, because the checkpoint does not say whether {} would lose the update",
             name_of(state.save_dtype));
  }
  return DType::kFp32;
}

void check_room_for_merge(const fs::path& out, int64_t bytes, DType dtype) {
  std::error_code unknown;
  const fs::space_info space = fs::space(out, unknown);
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(bytes)) return;
  throw InputError("{} has {} free, and the model takes {} in {}. Free some space, or choose another folder.",
                   out.string(), format_bytes(static_cast<int64_t>(space.available)), format_bytes(bytes),
                   name_of(dtype));
}

// A checkpoint holds what is trained, so the tensors that only pass through come from the model that the run started
// from. Null if there are none. Adds that model to `inputs`.
std::unique_ptr<hf::ModelWeights> open_tower(const checkpoint::Checkpoint& checkpoint, const std::string& base_model,
                                             std::vector<MergeInput>& inputs) {
  const checkpoint::CheckpointState& state = checkpoint.state();
  if (!state.notes.contains(kPassThroughNote)) {
    if (base_model.empty()) return nullptr;
    throw InputError(
        "model_name_or_path is set, but a base model is read only with --merge_lora, or for a vision tower. Add that, "
        "or leave this out.");
  }
  const fs::path folder = base_model.empty() ? fs::path(state.notes.at(kBaseFolderNote))
                                             : hf::resolve_model(base_model, "", hf::ModelParts::kAll);
  const auto refuse = [&](std::string_view fault) {
    throw InputError(
        "{}: {}. The vision tower is read from the model that the run started from, so give that, or another with the "
        "same tower, as "
        "--model_name_or_path.",
        folder.string(), fault);
  };
  if (!hf::holds_whole_model(folder)) refuse("holds no model");
  inputs.push_back({folder, "the base model"});
  auto weights = std::make_unique<hf::ModelWeights>(folder, hf::family_in(state.model_files).weights);
  if (hf::fingerprint_of_tensors(*weights, weights->pass_through()) != state.notes.at(kPassThroughNote))
    refuse("holds another vision tower");
  return weights;
}

}  // namespace

bool holds_adapter(const checkpoint::Checkpoint& checkpoint) {
  return checkpoint.state().model_files.contains(hf::kAdapterConfigFile);
}

std::vector<MergeInput> inputs_of(const checkpoint::Checkpoint& checkpoint) {
  std::vector<MergeInput> inputs{{checkpoint.folder(), "the checkpoint"},
                                 {checkpoint.folder() / checkpoint::kModelFilesFolder, "the checkpoint"}};
  const auto& notes = checkpoint.state().notes;
  if (notes.contains(kBaseFolderNote)) {
    inputs.push_back({notes.at(kBaseFolderNote), "the base model"});
  }
  return inputs;
}

void merge_checkpoint(const checkpoint::Checkpoint& checkpoint, const fs::path& out, std::optional<DType> dtype,
                      const std::string& base_model, bool overwrites) {
  const std::vector<TensorInfo> tensors = checkpoint.tensors(checkpoint::kWeightsSection);
  if (tensors.empty() || !checkpoint.state().model_files.contains(hf::kConfigFile)) {
    throw InputError("{}: holds no model. Merge another checkpoint.", checkpoint.folder().string());
  }
  const checkpoint::CheckpointState& state = checkpoint.state();
  std::vector<MergeInput> inputs = inputs_of(checkpoint);
  const std::unique_ptr<hf::ModelWeights> base = open_tower(checkpoint, base_model, inputs);
  const MergeTarget target(out, inputs, overwrites);
  write_merged(*checkpoint.section(checkpoint::kWeightsSection), tensors, state.model_files,
               hf::ModelRecord::of_notes(state.notes, state.step), target, merged_dtype(state, dtype), base.get());
}

void write_merged(TensorSource& weights, const std::vector<TensorInfo>& tensors, const hf::ModelFiles& files,
                  hf::ModelRecord record, const MergeTarget& out, DType dtype, hf::ModelWeights* base) {
  const std::vector<TensorInfo> ordered = hf::in_writing_order(tensors, hf::weight_map_in(files));
  hf::ModelWriter writer(out.folder(), files, ordered, dtype, base);
  const int64_t total = writer.bytes_of_weights();
  check_room_for_merge(out.folder(), total, dtype);
  Progress progress("merging", total);
  int64_t done = 0;
  for (const TensorInfo& tensor : ordered) {
    for_each_band(whole(tensor), dtype, [&](const Box& band, const Tensor& values) {
      weights.read(tensor, band, values);
      writer.append(values);
      done += values.bytes();
      progress.update(done, fmt::format("{} of {}", format_bytes(done), format_bytes(total)));
    });
  }
  record.sources = out.sources();
  writer.finish(std::move(record));
}

}  // namespace preftune::merge
