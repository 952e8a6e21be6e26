// Turns a checkpoint into a Hugging Face folder.
#pragma once

#include <filesystem>

#include "io/checkpoint.h"

namespace preftune {

// Holds a few rows of one tensor at a time. A merge that fails leaves `out` as it was.
void merge_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& out, DType dtype);

}  // namespace preftune
