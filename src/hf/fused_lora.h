// LoRA on fused experts, as PEFT stores it for target_parameters: all experts' factors in one pair of matrices.
//   A [experts * rank, inputs]    expert e has the rows from e * rank on
//   B [outputs, rank * experts]   expert e has the columns e, e + experts, e + 2 * experts, ...
// Where the outputs are those of gate and up together, each of the two gets the same A, and its own rows of B.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "hf/fused_experts.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

// Where a logical factor lies in a stored matrix. It is zero beyond that.
struct FactorView {
  TensorInfo stored;
  std::vector<int64_t> shape;  // The logical one.
  Range rows;                  // Of `stored`.
  int64_t first_col = 0;
  int64_t col_step = 1;
  int64_t cols = 0;
  float scale = 1;
  int64_t interleaved = 0;  // If not zero, `rows` count logical outputs, and `stored` has so many interleaved ones.

  static FactorView whole(const TensorInfo& stored) {
    return {stored, stored.shape, {0, stored.rows()}, 0, 1, stored.cols()};
  }

  bool is_whole() const { return shape == stored.shape && col_step == 1 && scale == 1 && interleaved == 0; }
  // As TensorSource::read, from all of `stored`'s values.
  void read(const std::vector<float>& values, const Box& box, const Tensor& to) const;
};

// The factors of each expert's modules, by their names, which start with `prefix`. B is multiplied by `scale`.
// Empty if the shapes do not fit `rank`.
std::map<std::string, FactorView> unpack_fused_lora(const std::string& prefix, const FusedExperts& layout,
                                                    const TensorInfo& a, const TensorInfo& b, int64_t rank,
                                                    float scale);

}  // namespace preftune::hf
