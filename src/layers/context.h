// What every layer is built on.
//
// A layer's forward() returns a record of what its backward() needs, and backward() adds to the parameters'
// gradients. Between layers, activations and their gradients lie on a tensor group as a TokenSplit says.
#pragma once

#include "backend/device.h"
#include "layers/tuning.h"
#include "parallel/mesh.h"
#include "params/parameters.h"

namespace preftune {

struct LayerContext {
  Device& device;
  const Axis& tensor;
  Parameters& parameters;
  const Tuning& tuning;
  bool sequence_parallel = false;

  // Of a replicated parameter that acts between layers, such as a norm's weight.
  Gradient between_layers() const { return sequence_parallel ? Gradient::kPartial : Gradient::kWhole; }

  Placement replicated(const TensorInfo& info, Gradient gradient) const {
    return replicate(info, tensor.rank(), gradient);
  }

  // A rank's part of `count` features, cut where rows stay aligned for tensor cores.
  Range share_of(int64_t count, int rank) const { return split(count, tensor.size(), rank, 8); }
  Range my_share_of(int64_t count) const { return share_of(count, tensor.rank()); }
};

}  // namespace preftune
