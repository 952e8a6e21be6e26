// What every layer is built on.
//
// A layer's forward() saves what its backward() needs, and backward() adds to the parameters'
// gradients. Between layers, activations and their gradients lie on a tensor group as a SequenceParallel says.
#pragma once

#include "backend/device.h"
#include "nn/peft_config.h"
#include "parallel/mesh.h"
#include "params/parameters.h"

namespace preftune::nn {

struct LayerContext {
  Device& device;
  const parallel::Axis& tensor;
  params::Parameters& parameters;
  const PeftConfig& tuning;
  bool sequence_parallel = false;

  // Of a replicated parameter that acts between layers, such as a norm's weight.
  params::Gradient between_layers() const {
    return sequence_parallel ? params::Gradient::kPartial : params::Gradient::kWhole;
  }

  params::Placement replicated(const TensorInfo& info, params::Gradient gradient) const {
    return params::replicate(info, tensor.rank(), gradient);
  }

  // A rank's part of `count` features, cut where rows stay aligned for tensor cores.
  Range shard_of(int64_t count, int rank) const { return split(count, tensor.size(), rank, 8); }
  Range my_shard_of(int64_t count) const { return shard_of(count, tensor.rank()); }
};

}  // namespace preftune::nn
