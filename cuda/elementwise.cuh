// The one kernel behind every operation that needs no sum across threads.
#pragma once

#include <cstdint>

#include "base/range.h"
#include "cuda/matrix.cuh"

namespace preftune::cuda {

inline constexpr int kElementwiseThreads = 256;

template <int N, class Body>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_kernel(Body body, int64_t rows, int64_t packs_in_row, int64_t first_col) {
  const int64_t pack = int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x;
  if (pack >= rows * packs_in_row) return;
  const int64_t row = rows == 1 ? 0 : pack / packs_in_row;
  body.template apply<N>(row, first_col + (pack - row * packs_in_row) * N);
}

// Covers [rows, cols] with calls of `body.apply<N>(row, col)`, each for N neighbouring columns. If `aligned`, N is
// Body::kWidth as far as that fits into a row. Elsewhere it is 1.
template <class Body>
void launch_elementwise(const Body& body, int64_t rows, int64_t cols, bool aligned, cudaStream_t stream) {
  const auto cover = [&](auto kernel, int64_t packs_in_row, int64_t first_col) {
    const auto blocks = static_cast<unsigned>(ceil_div(rows * packs_in_row, kElementwiseThreads));
    if (blocks > 0) launch(kernel, blocks, kElementwiseThreads, 0, stream, body, rows, packs_in_row, first_col);
  };
  const int64_t packs = aligned ? cols / Body::kWidth : 0;
  cover(elementwise_kernel<Body::kWidth, Body>, packs, 0);
  cover(elementwise_kernel<1, Body>, cols - packs * Body::kWidth, packs * Body::kWidth);
}

// The same, over tensors of one shape. `others` are those that the body addresses by column, but have other rows.
template <class Body>
void launch_elementwise(const Body& body, std::initializer_list<Tensor> tensors, std::initializer_list<Tensor> others,
                        cudaStream_t stream) {
  const Tensor& shape = *tensors.begin();
  expect_shape(shape, tensors);
  const bool aligned = rows_aligned(Body::kWidth, tensors) && rows_aligned(Body::kWidth, others);
  launch_elementwise(body, shape.rows, shape.cols, aligned, stream);
}

}  // namespace preftune::cuda
