// Weights for a model that starts from nothing. A value depends on the seed, the tensor's name and its place in the
// global tensor, so every layout starts from the same model.
#pragma once

#include <set>
#include <string>
#include <utility>

#include "base/random.h"
#include "tensor/tensor_source.h"

namespace preftune::params {

// Matrices are normal with this deviation, biases and the vectors named in `zeros` are 0, and other vectors are 1.
class RandomWeights final : public TensorSource {
 public:
  RandomWeights(uint64_t seed, float deviation, std::set<std::string> zeros = {})
      : random_(RandomStream(seed).fork("weights")), deviation_(deviation), zeros_(std::move(zeros)) {}

  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  RandomStream random_;
  float deviation_;
  std::set<std::string> zeros_;
};

}  // namespace preftune::params
