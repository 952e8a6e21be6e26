// Turns a checkpoint into a Hugging Face folder, or into a PEFT folder if it holds an adapter.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "hf/model_record.h"
#include "hf/model_weights.h"
#include "merge/merge_target.h"

namespace preftune::merge {

// The note that says how a checkpoint's save_dtype was chosen: "asked", or the input model's type.
inline constexpr const char* kDtypeOriginNote = "save_dtype_from";
inline constexpr const char* kDtypeWasAsked = "asked";
// The fingerprint of the tensors that a model passes through, which its checkpoints do not hold.
inline constexpr const char* kPassThroughNote = "pass_through";

bool holds_adapter(const checkpoint::Checkpoint& checkpoint);

// Holds a few rows of one tensor at a time. A merge that fails leaves `out` as it was. Without `dtype`, the type is
// the one that the run would have written at that step. A vision tower is read from the model that the run started
// from, or from `base_model` if that is not empty.
void merge_checkpoint(const checkpoint::Checkpoint& checkpoint, const std::filesystem::path& out,
                      std::optional<DType> dtype, const std::string& base_model = "", bool overwrites = true);

std::vector<MergeInput> inputs_of(const checkpoint::Checkpoint& checkpoint);

// Reads each tensor in bands of whole rows, in order and in `dtype`, and writes it to `out`, with the tensors that
// `base` passes through. `base` may be null.
void write_merged(TensorSource& weights, const std::vector<TensorInfo>& tensors, const hf::ModelFiles& files,
                  hf::ModelRecord record, const MergeTarget& out, DType dtype, hf::ModelWeights* base);

}  // namespace preftune::merge
