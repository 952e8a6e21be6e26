// Turns a checkpoint into a Hugging Face folder, or into a PEFT folder if it holds an adapter.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"

namespace preftune {

bool holds_adapter(const Checkpoint& checkpoint);

// Holds a few rows of one tensor at a time. A merge that fails leaves `out` as it was.
void merge_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& out, DType dtype);

// A folder that a merge reads, and so must not write to.
struct MergeInput {
  std::filesystem::path folder;
  std::string_view owner;  // "the checkpoint"
};

std::vector<MergeInput> inputs_of(const Checkpoint& checkpoint);

// Reads each tensor in bands of whole rows, in order and in `dtype`, and writes it to `out`.
void write_merged(TensorSource& weights, const std::vector<TensorInfo>& tensors, const ModelFiles& files,
                  const std::vector<MergeInput>& inputs, const std::filesystem::path& out, DType dtype);

}  // namespace preftune
