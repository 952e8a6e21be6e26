// Writes what the ranks hold: checkpoints, to which each rank adds its own file, and the finished model. Neither
// ever has more than a few rows of a tensor in host memory.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "io/checkpoint.h"
#include "train/learner.h"
#include "train/runtime.h"

namespace preftune {

// Collective. `fill` writes this rank's part, and must not communicate.
void save_checkpoint(const World& world, const std::filesystem::path& folder, const CheckpointState& state,
                     const std::function<void(ShardWriter&)>& fill);

// This rank's part of the master weights and the moments. Replicas each write a share of the rows.
void write_learner(ShardWriter& shard, const Learner& learner, const Runtime& runtime);

// What write_learner() stored, on whatever layout.
std::unique_ptr<TensorSource> trained_weights(const Checkpoint& checkpoint);
void read_moments(const Checkpoint& checkpoint, Moments& moments);

// Collective. Writes the master weights as a Hugging Face folder.
void export_model(const Runtime& runtime, const Parameters& parameters, const std::filesystem::path& folder,
                  const ModelFiles& files, DType dtype);

}  // namespace preftune
