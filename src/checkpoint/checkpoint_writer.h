// Saving a checkpoint: every rank begins it and writes a shard, and when all have, the first rank commits it. Any
// thread may do the work. `checkpoint_id` is the same on all ranks, and different for every checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_state.h"
#include "tensor/tensor_source.h"

namespace preftune::checkpoint {

// Long work on files calls this whenever it has made progress. It may throw, to end the work.
using OnProgress = std::function<void()>;

// The hidden folder, beside `final_folder`, in which the shards are written. Its name is never used twice, since for a
// minute other NFS clients would follow it to the folder that it was given to before.
std::filesystem::path staging_folder(const std::filesystem::path& final_folder, const std::string& checkpoint_id);

// Makes the staging folder, unless another rank has, and returns it.
std::filesystem::path begin_checkpoint(const std::filesystem::path& final_folder, const std::string& checkpoint_id);

// One rank's file. A failure to write, such as a full disk, throws Error.
class ShardWriter {
 public:
  ShardWriter(
      const std::filesystem::path& staging, int rank, const std::string& checkpoint_id, OnProgress on_progress = [] {});
  ShardWriter(const ShardWriter&) = delete;
  ShardWriter& operator=(const ShardWriter&) = delete;
  ~ShardWriter();

  // `values` has the box's shape, and is stored in its own type. The box may be empty.
  void write(const std::string& section, const TensorInfo& tensor, const Box& box, const Tensor& values);

  // Puts the file on the disk, and returns its entry for commit_checkpoint.
  std::string finish();

 private:
  struct Shard;
  std::unique_ptr<Shard> shard_;
  OnProgress on_progress_;
};

// Checks that the shards cover each tensor exactly once, completes the folder, and gives it its final name. A
// checkpoint of ours that had that name is removed only afterwards, and anything else is set aside.
void commit_checkpoint(const std::filesystem::path& final_folder, const std::string& checkpoint_id,
                       const CheckpointState& state, const std::vector<std::string>& shard_entries);

// Where a file system cannot exchange two folders, a commit that is cut short may leave the old checkpoint under a
// hidden name, and none under the final one. This gives each such checkpoint in `parent` its name back.
void restore_replaced_checkpoints(const std::filesystem::path& parent);

}  // namespace preftune::checkpoint
