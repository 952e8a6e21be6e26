// A tile of a 16-bit matrix product on tensor cores. The factors pass through a ring of stages in shared memory: while
// one is multiplied, the next two are on their way. All rows are aligned to 16 bytes, and have whole such chunks.
#pragma once

#include <cstdint>

#include "cuda/product_tile.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {

// One stage of a factor, as it lies in global memory: [kOuter, kDepth] if its inner index is contiguous, and else
// [kDepth, kOuter]. A spare chunk ends each row, so that the 8 rows that ldmatrix reads at once lie in different banks.
template <int kOuter, int kDepth, bool kInnerIsContiguous>
struct Stage {
  static constexpr int kHeight = kInnerIsContiguous ? kOuter : kDepth;
  static constexpr int kWidth = kInnerIsContiguous ? kDepth : kOuter;
  static constexpr int kStride = kWidth + kChunk;
  static constexpr int kElements = kHeight * kStride;

  // With zeros beyond the edges.
  template <int kThreads, class T>
  __device__ __forceinline__ static void start_copy(T* stage, Matrix<T> factor, int first_outer, int outer,
                                                    int first_inner, int inner) {
    constexpr int kAcross = kWidth / kChunk;
    constexpr int kDown = kThreads / kAcross;
    static_assert(kThreads % kAcross == 0 && kHeight % kDown == 0);
    const int own_row = static_cast<int>(threadIdx.x) / kAcross;
    const int own_col = static_cast<int>(threadIdx.x) % kAcross * kChunk;
    const int row = (kInnerIsContiguous ? first_outer : first_inner) + own_row;
    const int col = (kInnerIsContiguous ? first_inner : first_outer) + own_col;
    const int rows_left = col < (kInnerIsContiguous ? inner : outer) ? (kInnerIsContiguous ? outer : inner) - row : 0;
    const T* from = factor.at(row, col);
#pragma unroll
    for (int down = 0; down < kHeight; down += kDown, from += kDown * factor.stride)
      cp_async<16>(stage + (own_row + down) * kStride + own_col, from, down < rows_left);
  }

  // A square of 16, as four of 8: the outer index moves first if kOuterFirst, as in the left factor of mma().
  template <bool kOuterFirst, class T>
  __device__ __forceinline__ static void read(uint32_t (&out)[4], const T* stage, int outer, int inner) {
    const int lane = static_cast<int>(threadIdx.x) % kLanes;
    outer += (kOuterFirst ? lane / 8 % 2 : lane / 16) * 8;
    inner += (kOuterFirst ? lane / 16 : lane / 8 % 2) * 8;
    if constexpr (kInnerIsContiguous) {
      ldmatrix(out, stage + (outer + lane % 8) * kStride + inner);
    } else {
      ldmatrix_transposed(out, stage + (inner + lane % 8) * kStride + outer);
    }
  }
};

// Four warps make 128 x 128 values. A thin tile of 16 x 64 is for products that wait for memory: it gives them more
// blocks, with more bytes in flight. Both add their terms in the same order.
template <bool kThin, bool kTransposeA, bool kTransposeB>
struct MmaTiles {
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kRows = kThin ? 16 : 128;
  static constexpr int kCols = kThin ? 64 : 128;
  static constexpr int kDepth = kThin ? 128 : 32;
  static constexpr int kWarpSide = kThin ? 16 : 64;
  static constexpr int kSquares = kWarpSide / 16;
  static constexpr int kStages = 3;
  using A = Stage<kRows, kDepth, !kTransposeA>;
  using B = Stage<kCols, kDepth, kTransposeB>;
  static constexpr int kStageElements = A::kElements + B::kElements;
  static constexpr int kSharedBytes = kStages * kStageElements * 2;
  static_assert(kSharedBytes <= 64 << 10, "what Turing has");

  using Sums = float[kSquares][2 * kSquares][4];

  template <class T>
  __device__ __forceinline__ static void add_stage(Sums& sums, const T* stage, int warp_row, int warp_col) {
#pragma unroll
    for (int inner = 0; inner < kDepth; inner += 16) {
      uint32_t a[kSquares][4];
#pragma unroll
      for (int i = 0; i < kSquares; ++i) A::template read<true>(a[i], stage, warp_row + 16 * i, inner);
#pragma unroll
      for (int j = 0; j < kSquares; ++j) {
        uint32_t b[4];
        B::template read<false>(b, stage + A::kElements, warp_col + 16 * j, inner);
#pragma unroll
        for (int i = 0; i < kSquares; ++i) {
          mma<T>(sums[i][2 * j], a[i], b[0], b[1]);
          mma<T>(sums[i][2 * j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  // A row's old values are all asked for before the first is needed.
  template <class Out, class T>
  __device__ __forceinline__ static void write(const ProductTile<Out, T>& tile, const Sums& sums, int first_row,
                                               int first_col) {
    const int lane = static_cast<int>(threadIdx.x) % kLanes;
    const int col = first_col + lane % kQuad * 2;
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i) {
      const int row = first_row + 8 * i + lane / kQuad;
      if (row >= tile.m) break;
      Out* const first = tile.out.at(row, col);
      Pack<2> pairs[2 * kSquares] = {};
#pragma unroll
      for (int j = 0; j < 2 * kSquares; ++j) {
        if (tile.accumulate && col + 8 * j < tile.n) pairs[j] = load<2>(first + 8 * j);
      }
#pragma unroll
      for (int j = 0; j < 2 * kSquares; ++j) {
        pairs[j][0] += sums[i / 2][j][i % 2 * 2];
        pairs[j][1] += sums[i / 2][j][i % 2 * 2 + 1];
        if (col + 8 * j < tile.n) store(first + 8 * j, pairs[j]);
      }
    }
  }

  template <class Out, class T>
  __device__ __forceinline__ static void multiply(const ProductTile<Out, T>& tile) {
    multiply(tile, [&](T* stage, int first) {
      B::template start_copy<kThreads>(stage, tile.b, tile.first_col, tile.n, first, tile.k);
    });
  }

  // fill_right(stage, first) writes, or starts to copy, the right factor from the inner index `first`. It is called for
  // each stage in turn.
  template <class Out, class T, class FillRight>
  __device__ __forceinline__ static void multiply(const ProductTile<Out, T>& tile, const FillRight& fill_right) {
    T* const ring = dyn_smem<T, kSharedBytes>();
    const auto start_copy = [&](int stage, int first) {
      if (first < tile.k) {
        T* const a = ring + stage * kStageElements;
        A::template start_copy<kThreads>(a, tile.a, tile.first_row, tile.m, first, tile.k);
        fill_right(a + A::kElements, first);
      }
      cp_commit();
    };
    const int warp = warp_index();
    const int warp_row = warp / (kCols / kWarpSide) * kWarpSide;
    const int warp_col = warp % (kCols / kWarpSide) * kWarpSide;
    const bool active = tile.first_row + warp_row < tile.m && tile.first_col + warp_col < tile.n;

#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) start_copy(stage, stage * kDepth);
    Sums sums = {};
    int stage = 0;
    for (int first = 0; first < tile.k; first += kDepth) {
      cp_wait<kStages - 2>();
      __syncthreads();  // This stage has arrived, and nobody still reads the one before it.
      start_copy(stage == 0 ? kStages - 1 : stage - 1, first + (kStages - 1) * kDepth);
      if (active) add_stage(sums, ring + stage * kStageElements, warp_row, warp_col);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    if (active) write(tile, sums, tile.first_row + warp_row, tile.first_col + warp_col);
  }
};

}  // namespace preftune::cuda
