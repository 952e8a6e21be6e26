// Weights for a model that starts from nothing. A value depends on the seed, the tensor's name and its place in the
// global tensor, so every layout starts from the same model.
#pragma once

#include "base/random.h"
#include "tensor/tensor_source.h"

namespace preftune {

// Matrices are normal with this deviation, biases are 0, and the other vectors, which scale norms, are 1.
class RandomWeights final : public TensorSource {
 public:
  RandomWeights(uint64_t seed, float deviation) : random_(RandomStream(seed).fork("weights")), deviation_(deviation) {}

  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  RandomStream random_;
  float deviation_;
};

}  // namespace preftune
