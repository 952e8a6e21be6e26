// Matrices as bitsandbytes saves them in NF4. NAME holds two codes a byte, the first in the high half, under whatever
// element type quant_storage gave it. The tensors NAME.absmax, NAME.quant_state.bitsandbytes__nf4 and others beside it
// hold the scales and the true shape.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hf/stored_tensor.h"

namespace preftune::hf {

class Nf4Matrix {
 public:
  // Moves the matrix and its companions out of `tensors`. Throws InputError.
  Nf4Matrix(const std::string& name, std::map<std::string, StoredTensor>& tensors);

  const std::vector<int64_t>& shape() const { return shape_; }

  // As TensorSource::read. Each value is its code times its block's scale, in fp32.
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) const;

 private:
  // With double quantisation, a block's scale is codes[its byte] * scales[its group] + offset.
  struct Nested {
    StoredTensor codes;
    StoredTensor scales;
    float offset = 0;
  };

  std::vector<float> read_scales(Range blocks) const;

  std::vector<int64_t> shape_;
  StoredTensor packed_;
  StoredTensor scales_;
  std::optional<Nested> nested_;
};

// Moves every NF4 matrix out of `tensors`. Throws InputError if they hold weights that are quantised in another way.
std::map<std::string, Nf4Matrix> take_nf4_matrices(std::map<std::string, StoredTensor>& tensors);

}  // namespace preftune::hf
