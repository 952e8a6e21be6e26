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

  // The same from a matrix of which read(row, col, count) gives four neighbours in a row, the first `count` inside it.
  template <class Read>
  __device__ __forceinline__ static void fill_by(float* stage, const Read& read, bool inner_is_contiguous,
                                                 int first_outer, int outer, int first_inner, int inner) {
    static_assert(kThreads * kEach == kRows * kDepth);
    const int width = inner_is_contiguous ? kDepth : kRows;
    const int own_row = static_cast<int>(threadIdx.x) * kEach / width;
    const int own_col = static_cast<int>(threadIdx.x) * kEach % width;
    const int row = (inner_is_contiguous ? first_outer : first_inner) + own_row;
    const int col = (inner_is_contiguous ? first_inner : first_outer) + own_col;
    const int count =
        row < (inner_is_contiguous ? outer : inner) ? min((inner_is_contiguous ? inner : outer) - col, kEach) : 0;
    const Pack<kEach> values = count > 0 ? read(row, col, count) : Pack<kEach>{};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int place = inner_is_contiguous ? (own_col + i) * kPitch + own_row : own_row * kPitch + own_col + i;
      stage[place] = i < count ? values[i] : 0;
    }
  }

  template <class Out, class T>
  __device__ __forceinline__ static void multiply(const ProductTile<Out, T>& tile) {
    multiply_with(tile, [&](float* stage, int first) {
      fill(stage, tile.b, tile.transpose_b, tile.first_col, tile.n, first, tile.k);
    });
  }

  // With the right factor that `read` gives, as for fill_by(), in place of tile.b.
  template <class Out, class T, class Read>
  __device__ __forceinline__ static void multiply(const ProductTile<Out, T>& tile, const Read& read) {
    multiply_with(tile, [&](float* stage, int first) {
      fill_by(stage, read, tile.transpose_b, tile.first_col, tile.n, first, tile.k);
    });
  }

 private:
  template <class Out, class T, class FillRight>
  __device__ __forceinline__ static void multiply_with(const ProductTile<Out, T>& tile, const FillRight& fill_right) {
    const int x = static_cast<int>(threadIdx.x) % kSide;
    const int y = static_cast<int>(threadIdx.x) / kSide;
    float* a = dyn_smem<float, kSharedBytes>();
    float* b = a + kDepth * kPitch;
    float sums[kEach * kEach] = {};
    for (int first = 0; first < tile.k; first += kDepth) {
      fill(a, tile.a, !tile.transpose_a, tile.first_row, tile.m, first, tile.k);
      fill_right(b, first);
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
