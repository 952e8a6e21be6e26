// A rank's part of a checkpoint on its way to the disk: plain copies of the master weights and the moments, in host
// memory. Replicas each take a share of the rows.
#pragma once

#include <functional>
#include <memory>

#include "checkpoint/checkpoint_writer.h"
#include "optim/optimizer.h"
#include "runtime/layout.h"

namespace preftune::output {

// The tensors that a checkpoint holds, on the device.
struct TrainedTensors {
  const params::Parameters& parameters;
  const optim::Moments* moments;  // Null for a checkpoint of the weights alone.

  TrainedTensors without_moments_if(bool only_model) const { return {parameters, only_model ? nullptr : moments}; }
};

class Snapshot {
 public:
  static int64_t bytes_of(const TrainedTensors& trained, const parallel::Mesh& mesh);

  // Takes the memory and touches it, so that no save waits for pages. Throws Error if the system refuses.
  Snapshot(const TrainedTensors& trained, const runtime::ParallelContext& place);

  // Copies the state. Any thread may call the result, until the next copy is taken.
  std::function<void(checkpoint::ShardWriter&)> take() const;

 private:
  TrainedTensors trained_;
  runtime::ParallelContext place_;
  std::shared_ptr<std::byte> memory_;
};

// The same shard without a snapshot: only a few rows of a tensor are in host memory at a time.
void stream_trained(checkpoint::ShardWriter& shard, const TrainedTensors& trained,
                    const runtime::ParallelContext& place);

}  // namespace preftune::output
