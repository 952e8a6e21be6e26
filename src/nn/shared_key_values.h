// The keys and values that one layer stores during a pass, and that later layers reuse. The backward pass meets those
// layers first, so the sum of their gradients is whole when it reaches the one that stored them.
#pragma once

#include <map>

#include "backend/device.h"

namespace preftune::nn {

// `layer` is the one that stores. The tensors are [keys, 2 * this rank's key-value heads * head_size].
class SharedKeyValues {
 public:
  // Keeps a copy, which outlives whatever recomputation frees.
  void store(Device& device, int layer, const Tensor& keys_and_values);
  // For a cache, which outlives the pass.
  void lend(int layer, const Tensor& entries) { layers_[layer].keys_and_values = Buffer::borrow(entries); }
  const Tensor& of(int layer) const { return layers_.at(layer).keys_and_values; }

  void add_gradient(Device& device, int layer, const Tensor& gradient);
  // Adds the sum to the storing layer's own gradient, and frees all that was kept for that layer.
  void take_gradient(Device& device, int layer, const Tensor& own_gradient);

 private:
  struct Entry {
    Buffer keys_and_values;
    Buffer gradient;  // fp32, since tens of layers may add to it.
  };

  std::map<int, Entry> layers_;
};

}  // namespace preftune::nn
