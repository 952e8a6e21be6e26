#include "nn/shared_key_values.h"

#include <utility>

namespace preftune::nn {

void SharedKeyValues::store(Device& device, int layer, const Tensor& keys_and_values) {
  Buffer& kept = layers_[layer].keys_and_values;
  if (!kept.empty()) return;  // The layer is being recomputed, with the same bits.
  kept = device.copy_of(keys_and_values);
}

void SharedKeyValues::add_gradient(Device& device, int layer, const Tensor& gradient) {
  Buffer wide = device.empty(DType::kFp32, gradient.rows, gradient.cols);
  device.run(op::Copy{wide, gradient});
  Buffer& sum = layers_.at(layer).gradient;
  if (sum.empty()) {
    sum = std::move(wide);
  } else {
    device.run(op::Scale{.out = sum, .in = wide, .accumulate = true});
  }
}

void SharedKeyValues::take_gradient(Device& device, int layer, const Tensor& own_gradient) {
  add_gradient(device, layer, own_gradient);
  device.run(op::Copy{own_gradient, layers_.at(layer).gradient});
  layers_.erase(layer);
}

}  // namespace preftune::nn
