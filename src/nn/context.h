// What every layer is built on.
//
// A layer's forward() saves what its backward() needs, and backward() adds to the parameters'
// gradients. Between layers, activations and their gradients lie on a tensor group as a SequenceParallel says.
#pragma once

#include "backend/device.h"
#include "backend/lora_operations.h"
#include "nn/peft_config.h"
#include "parallel/mesh.h"
#include "params/parameters.h"

namespace preftune::nn {

// In 16 bits. A product is fastest where its rows start at such lines.
inline constexpr int64_t kColsInCacheLine = 64;

struct LayerContext {
  Device& device;
  const parallel::Axis& tensor;
  params::Parameters& parameters;
  const PeftConfig& tuning;
  bool sequence_parallel = false;
  const parallel::Axis* context_group = nullptr;

  // Of a replicated parameter that acts between layers, such as a norm's weight.
  params::Gradient between_layers() const {
    return sequence_parallel ? params::Gradient::kPartial : params::Gradient::kWhole;
  }

  // What a linear layer's input, and the gradient of its output, should have for FusedLora. Zero where there is none.
  int64_t spare_cols() const {
    const int64_t rank = tuning.lora ? tuning.lora->rank : 0;
    const bool fuses = device.backend().info().gpu && device.compute_type() != DType::kFp32 &&
                       rank % op::kLoraStep == 0 && rank <= op::kMostLoraRank;
    return fuses ? round_up(op::kMostLoraModules * rank, kColsInCacheLine) : 0;
  }

  params::Placement replicated(const TensorInfo& info, params::Gradient gradient) const {
    return params::replicate(info, tensor.rank(), gradient);
  }

  // A rank's part of `count` features, cut where rows stay aligned for tensor cores.
  Range shard_of(int64_t count, int rank) const { return split(count, tensor.size(), rank, 8); }
  Range my_shard_of(int64_t count) const { return shard_of(count, tensor.rank()); }
};

}  // namespace preftune::nn
