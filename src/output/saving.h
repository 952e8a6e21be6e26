// Writes and reads what the ranks hold: checkpoints, to which each rank adds its own file, and the finished model.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "hf/model_record.h"
#include "load/model_source.h"
#include "optim/optimizer.h"
#include "runtime/runtime.h"

namespace preftune::output {

inline constexpr const char* kFirstMomentSection = "first_moment";
inline constexpr const char* kSecondMomentSection = "second_moment";

// The section that holds a trained tensor's values.
const char* section_of(const TensorInfo& tensor);
Tensor master_of(const params::Parameters& parameters, const params::TensorShard& piece);

// What each takes on the disk, but for headers.
int64_t checkpoint_bytes(const params::Parameters& parameters, const hf::ModelFiles& files, bool only_model = false);
int64_t model_bytes(const params::Parameters& parameters, const load::ModelSource& source, DType dtype);

// Collective.
std::string agree_on_checkpoint_id(const parallel::World& world);

// Collective. `fill` writes this rank's part, and must not communicate. A save that fails leaves nothing behind.
void save_checkpoint(const parallel::World& world, const std::filesystem::path& folder,
                     const checkpoint::CheckpointState& state,
                     const std::function<void(checkpoint::ShardWriter&)>& fill);

// The master weights that a run saved, on whatever layout.
std::unique_ptr<TensorSource> trained_weights(const checkpoint::Checkpoint& checkpoint);
bool has_moments(const checkpoint::Checkpoint& checkpoint);
void read_moments(const checkpoint::Checkpoint& checkpoint, optim::Moments& moments);

// Collective. Writes the master weights as a Hugging Face folder, with a few rows of a tensor in host memory at a time.
void export_model(const runtime::Runtime& runtime, const params::Parameters& parameters,
                  const std::filesystem::path& folder, const load::ModelSource& source, DType dtype,
                  const hf::ModelRecord& record);

}  // namespace preftune::output
