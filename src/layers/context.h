// What every layer is built on.
//
// A layer's forward() returns a record of what its backward() needs, and backward() adds to the parameters'
// gradients. Activations between layers, and their gradients, are whole and equal on all ranks of a tensor group.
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

  Placement replicated(const TensorInfo& info, Gradient gradient) const {
    return replicate(info, tensor.rank(), gradient);
  }

  // A rank's part of `count` features, cut where rows stay aligned for tensor cores.
  Range share_of(int64_t count, int rank) const { return split(count, tensor.size(), rank, 8); }
  Range my_share_of(int64_t count) const { return share_of(count, tensor.rank()); }
};

}  // namespace preftune
