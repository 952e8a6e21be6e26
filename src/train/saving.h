// Writes and reads what the ranks hold: checkpoints, to which each rank adds its own file, and the finished model.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "io/checkpoint.h"
#include "io/model_record.h"
#include "train/learner.h"
#include "train/runtime.h"

namespace preftune {

inline constexpr const char* kFirstMomentSection = "first_moment";
inline constexpr const char* kSecondMomentSection = "second_moment";

// The section that holds a trained tensor's values.
const char* section_of(const TensorInfo& tensor);
Tensor master_of(const Parameters& parameters, const Piece& piece);

// What each takes on the disk, but for headers.
int64_t checkpoint_bytes(const Parameters& parameters, const ModelFiles& files);
int64_t model_bytes(const Parameters& parameters, const ModelFiles& files, DType dtype);

// Collective.
std::string agree_on_checkpoint_id(const World& world);

// Collective. `fill` writes this rank's part, and must not communicate. A save that fails leaves nothing behind.
void save_checkpoint(const World& world, const std::filesystem::path& folder, const CheckpointState& state,
                     const std::function<void(ShardWriter&)>& fill);

// What a learner saved, on whatever layout.
std::unique_ptr<TensorSource> trained_weights(const Checkpoint& checkpoint);
void read_moments(const Checkpoint& checkpoint, Moments& moments);

// Collective. Writes the master weights as a Hugging Face folder, with a few rows of a tensor in host memory at a time.
void export_model(const Runtime& runtime, const Parameters& parameters, const std::filesystem::path& folder,
                  const ModelFiles& files, DType dtype, const ModelRecord& record);

}  // namespace preftune
