// Writes what the ranks hold: checkpoints, to which each rank adds its own file, and the finished model. Neither
// ever has more than a few rows of a tensor in host memory.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "io/checkpoint.h"
#include "params/parameters.h"
#include "train/runtime.h"

namespace preftune {

// Collective. `fill` writes this rank's part, and must not communicate.
void save_checkpoint(const World& world, const std::filesystem::path& folder, const CheckpointState& state,
                     const std::function<void(ShardWriter&)>& fill);

// This rank's part of a flat array of `parameters`. The copies in a data group each write a share of the rows.
void write_flat_array(ShardWriter& shard, const std::string& section, const Tensor& flat, const Parameters& parameters,
                      const Runtime& runtime);

// Collective. Writes the master weights as a Hugging Face folder.
void export_model(const Runtime& runtime, const Parameters& parameters, const std::filesystem::path& folder,
                  const ModelFiles& files, DType dtype);

}  // namespace preftune
