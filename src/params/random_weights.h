// Weights for a model that starts from nothing. A value depends on the seed, the tensor's name and its place in the
// global tensor, so every layout starts from the same model.
#pragma once

#include "base/random.h"
#include "tensor/tensor_source.h"

namespace preftune::params {

// Matrices are normal with this deviation, biases are 0, and the other vectors, which scale norms, are `norm_weight`.
class RandomWeights final : public TensorSource {
 public:
  RandomWeights(uint64_t seed, float deviation, float norm_weight = 1)
      : random_(RandomStream(seed).fork("weights")), deviation_(deviation), norm_weight_(norm_weight) {}

  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  RandomStream random_;
  float deviation_;
  float norm_weight_;
};

}  // namespace preftune::params
