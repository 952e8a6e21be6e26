// A checkpoint holds named global tensors in sections, such as "weights" and "first_moment". Each tensor is covered
// exactly once by boxes that the ranks wrote, so any layout can read it. docs/checkpoint-format.md defines the format.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_state.h"
#include "checkpoint/checkpoint_writer.h"
#include "tensor/tensor_source.h"

namespace preftune::checkpoint {

struct Manifest;

// Whatever is missing, damaged or from another checkpoint is a Damage that names the file. A fault of the system,
// or a newer format, is another InputError.
class Checkpoint {
 public:
  // Checks the manifest, the model files, and each shard's size and identity. Reads no tensor. Ranks can divide
  // the shards, each taking one of `parts` parts.
  explicit Checkpoint(const std::filesystem::path& folder, int part = 0, int parts = 1);

  const std::filesystem::path& folder() const { return folder_; }
  const CheckpointState& state() const { return state_; }

  // In the order of their names. Empty if there is no such section.
  std::vector<TensorInfo> tensors(const std::string& section) const;

  // The source may outlive this object. It opens only the shards that hold a box, and checks all that it reads.
  std::unique_ptr<TensorSource> section(const std::string& name) const;

  // Checks every byte of the shards, which can be divided in the same way.
  void verify(int part = 0, int parts = 1) const;

 private:
  std::filesystem::path folder_;
  std::shared_ptr<const Manifest> manifest_;
  CheckpointState state_;
};

// The checkpoint-N folders, highest step first. They are not opened, so some may be damaged.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& output_dir);

}  // namespace preftune::checkpoint
