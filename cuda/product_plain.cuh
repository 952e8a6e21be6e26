// A tile of a matrix product on the ordinary cores, for any shape, stride and alignment.
#pragma once

#include "cuda/product_tile.cuh"

namespace preftune::cuda {

struct PlainTiles {
  // The threads form a square, and each makes kEach x kEach values.
  static constexpr int kSide = 16;
  static constexpr int kEach = 4;
  static constexpr int kThreads = kSide * kSide;
  static constexpr int kRows = kSide * kEach;
  static constexpr int kCols = kRows;
  static constexpr int kDepth = 16;
  static constexpr int kPitch = kRows + 1;  // Odd, so that writing down a column meets no bank twice.
  static constexpr int kSharedBytes = sizeof(float) * 2 * kDepth * kPitch;

  // Fills stage[kDepth, kPitch] from a factor seen as [outer, inner], with zeros beyond the edges.
  template <class T>
  __device__ static void fill(float* stage, Matrix<T> factor, bool inner_is_contiguous, int first_outer, int outer,
                              int first_inner, int inner) {
    for (auto i = static_cast<int>(threadIdx.x); i < kRows * kDepth; i += kThreads) {
      const int across = inner_is_contiguous ? i / kDepth : i % kRows;
      const int down = inner_is_contiguous ? i % kDepth : i / kRows;
      const int o = first_outer + across;
      const int k = first_inner + down;
      float value = 0;
      if (o < outer && k < inner) value = static_cast<float>(inner_is_contiguous ? *factor.at(o, k) : *factor.at(k, o));
      stage[down * kPitch + across] = value;
    }
  }

  template <class Out, class T>
  __device__ __forceinline__ static void multiply(const ProductTile<Out, T>& tile) {
    const int x = static_cast<int>(threadIdx.x) % kSide;
    const int y = static_cast<int>(threadIdx.x) / kSide;
    float* a = dyn_smem<float, kSharedBytes>();
    float* b = a + kDepth * kPitch;
    float sums[kEach * kEach] = {};
    for (int first = 0; first < tile.k; first += kDepth) {
      fill(a, tile.a, !tile.transpose_a, tile.first_row, tile.m, first, tile.k);
      fill(b, tile.b, tile.transpose_b, tile.first_col, tile.n, first, tile.k);
      __syncthreads();
      for (int k = 0; k < kDepth; ++k) {
#pragma unroll
        for (int i = 0; i < kEach * kEach; ++i)
          sums[i] += a[k * kPitch + i / kEach * kSide + y] * b[k * kPitch + i % kEach * kSide + x];
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i) {
      const int row = tile.first_row + i / kEach * kSide + y;
      const int col = tile.first_col + i % kEach * kSide + x;
      if (row >= tile.m || col >= tile.n) continue;
      Out* result = tile.out.at(row, col);
      *result = static_cast<Out>(tile.accumulate ? static_cast<float>(*result) + sums[i] : sums[i]);
    }
  }
};

}  // namespace preftune::cuda
