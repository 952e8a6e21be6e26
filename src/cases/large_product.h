// Checks a matrix product of any size in milliseconds of the host's time.
//
// The rows of the left factor repeat after 7, and the columns of the right one after 29. So 7 x 29 dot products in
// float64 give the whole result, and the device can fill the factors by copying. The device then finds the row that is
// furthest from that result, and the host judges that row and the last.
#pragma once

#include <compare>
#include <cstdint>

#include "cases/check.h"

namespace preftune::cases {

// All that cuBLASLt's choice of an algorithm may depend on, but for the number of tokens.
struct ProductShape {
  // The tokens are the rows of `op.a`, as in each of a linear layer's three products. `grouped` stands for the experts'
  // kernels, GroupedMatmul and GroupedGradient.
  explicit ProductShape(const op::Matmul& op, bool grouped = false);
  auto operator<=>(const ProductShape&) const = default;

  struct Matrix {
    DType dtype;
    int64_t stride;
    int64_t misalignment;  // Bytes past a multiple of 256.
    auto operator<=>(const Matrix&) const = default;
  };

  Matrix out;
  Matrix a;
  Matrix b;
  int64_t a_cols;
  int64_t n;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
  bool bias;
  bool grouped;
};

// At up to three uneven numbers of tokens, none above `most_tokens`. It needs memory for the factors and two results.
Check check_of(const ProductShape& shape, int64_t most_tokens);

}  // namespace preftune::cases
