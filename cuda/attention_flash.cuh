// What the three flash kernels are made of: tiles in shared memory, a warp's products on tensor cores, and the mask.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/attention_walk.cuh"
#include "cuda/device.cuh"
#include "cuda/matrix.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {

// A row in shared memory ends in a spare chunk. That makes its stride an odd number of chunks, so the 8 rows that
// ldmatrix reads at once lie in different banks, and every address is a lane's base plus a constant.
//
// Each kernel's Shape adds to this: a block of kThreads keeps kRows rows in kSharedBytes, a warp has kSlabs slabs of 16
// of them, and the other side goes by in steps of kStep rows. Where the sums of a whole head are more than a warp's
// registers, kParts warps share each slab: all compute its scores, and each keeps kCols of its columns.
template <int kHeadSize>
struct HeadShape {
  static constexpr int kHead = kHeadSize;
  static constexpr int kStride = kHead + kChunk;
  static constexpr int kRowBytes = 2 * kStride;
};

// A warp's fp32 matrix [16 kSlabs, kCols], spread over its lanes' registers as mma leaves it.
template <int kSlabs, int kCols>
struct Fragments {
  // A thread has values in this many rows.
  static constexpr int kOwnRows = 2 * kSlabs;

  __device__ static int row(int own_row) { return 8 * own_row + threadIdx.x % kLanes / kQuad; }
  __device__ static int col(int own_col) { return own_col / 2 * 8 + own_col % 2 + threadIdx.x % kQuad * 2; }

  __device__ float& operator()(int own_row, int own_col) {
    return values[own_row / 2][own_col / 2][own_row % 2 * 2 + own_col % 2];
  }

  // Calls `visit(value, own_row, own_col)`. The indices are constants once this is unrolled.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int own_row = 0; own_row < kOwnRows; ++own_row) {
#pragma unroll
      for (int own_col = 0; own_col < kCols / kQuad; ++own_col) visit((*this)(own_row, own_col), own_row, own_col);
    }
  }

  float values[kSlabs][kCols / 8][4] = {};
};

// Eight neighbouring threads copy 128 bytes of a row.
inline constexpr int kCopyThreads = 8;

__device__ __forceinline__ int own_chunk() { return threadIdx.x % kCopyThreads * kChunk; }

// Calls `visit(row, col)` for this thread's chunks of a tile, each at column col + own_chunk(). `col` is a constant,
// which goes into the instruction that uses the address.
template <class Shape, int kRows, class Visit>
__device__ __forceinline__ void each_chunk(Visit visit) {
  constexpr int kPassRows = Shape::kThreads / kCopyThreads;
  constexpr int kPassCols = kCopyThreads * kChunk;
#pragma unroll
  for (int first_row = 0; first_row < kRows; first_row += kPassRows) {
    const int row = first_row + threadIdx.x / kCopyThreads;
    if (first_row + kPassRows > kRows && row >= kRows) break;
#pragma unroll
    for (int col = 0; col < Shape::kHead; col += kPassCols) {
      if (col + kPassCols <= Shape::kHead || col + own_chunk() < Shape::kHead) visit(row, col);
    }
  }
}

// With a stride of 32 bits, a row's 64-bit address takes one instruction instead of five.
template <class T>
__device__ __forceinline__ T* row_address(Matrix<T> matrix, int row, int column) {
  const auto stride_bytes = static_cast<uint32_t>(matrix.stride * sizeof(T));
  char* first = reinterpret_cast<char*>(matrix.data + column);
  return reinterpret_cast<T*>(first + uint64_t{static_cast<uint32_t>(row)} * stride_bytes);
}

// Starts to copy `count` heads into a tile, whose row r is row `source_row(r)` of the matrix. The rest becomes zero.
template <class Shape, int kRows, class T, class SourceRow>
__device__ __forceinline__ void gather_tile(T* tile, int count, int head_size, Matrix<T> from, SourceRow source_row,
                                            int column) {
  each_chunk<Shape, kRows>([&](int row, int col) {
    const T* source = row_address(from, source_row(row), column + own_chunk()) + col;
    cp_async<16>(tile + row * Shape::kStride + own_chunk() + col, source, row < count && own_chunk() + col < head_size);
  });
}

template <class Shape, int kRows, class T>
__device__ __forceinline__ void load_tile(T* tile, int count, int head_size, Matrix<T> from, int first_row,
                                          int column) {
  gather_tile<Shape, kRows>(tile, count, head_size, from, [&](int row) { return first_row + row; }, column);
}

// Rounds a warp's sums into the tile at `corner`. From there store_tile can write whole sectors.
template <class Shape, class T, int kCols>
__device__ __forceinline__ void stage(T* corner, Fragments<Shape::kSlabs, kCols>& sums, float factor) {
  sums.each([&](float& value, int own_row, int own_col) {
    if (own_col % 2 != 0) return;
    *reinterpret_cast<uint32_t*>(corner + sums.row(own_row) * Shape::kStride + sums.col(own_col)) =
        round_pair<T>(factor * value, factor * sums(own_row, own_col + 1));
  });
}

template <class Shape, class T>
__device__ __forceinline__ void store_tile(Matrix<T> to, int first_row, int column, const T* tile, int count,
                                           int head_size) {
  each_chunk<Shape, Shape::kRows>([&](int row, int col) {
    if (row >= count || own_chunk() + col >= head_size) return;
    *reinterpret_cast<uint4*>(row_address(to, first_row + row, column + own_chunk()) + col) =
        *reinterpret_cast<const uint4*>(tile + row * Shape::kStride + own_chunk() + col);
  });
}

// products += own other^T, for the warp's own rows and a step of the other side.
template <class Shape, class T>
__device__ __forceinline__ void add_products(Fragments<Shape::kSlabs, Shape::kStep>& products, const T* own,
                                             const T* other) {
  const int lane = threadIdx.x % kLanes;
  own += lane % 16 * Shape::kStride + lane / 16 * kChunk;
  other += (lane / 16 * 8 + lane % 8) * Shape::kStride + lane / 8 % 2 * kChunk;
#pragma unroll
  for (int col = 0; col < Shape::kHead; col += 16) {
    uint32_t a[Shape::kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) ldmatrix(a[slab], own + 16 * slab * Shape::kStride + col);
#pragma unroll
    for (int n = 0; n < Shape::kStep / 8; n += 2) {
      uint32_t b[4];
      ldmatrix(b, other + 8 * n * Shape::kStride + col);
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        mma<T>(products.values[slab][n], a[slab], b[0], b[1]);
        mma<T>(products.values[slab][n + 1], a[slab], b[2], b[3]);
      }
    }
  }
}

// sums += weights other. Two neighbouring results of mma are laid out as its next left operand, so the weights stay in
// their registers.
template <class Shape, class T, int kCols>
__device__ __forceinline__ void add_weighted(Fragments<Shape::kSlabs, kCols>& sums,
                                             const Fragments<Shape::kSlabs, Shape::kStep>& weights, const T* other) {
  const int lane = threadIdx.x % kLanes;
  other += lane % 16 * Shape::kStride + lane / 16 * kChunk;
#pragma unroll
  for (int row = 0; row < Shape::kStep; row += 16) {
    uint32_t a[Shape::kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const float (&four)[4] = weights.values[slab][row / 8 + r / 2];
        a[slab][r] = round_pair<T>(four[r % 2 * 2], four[r % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int n = 0; n < kCols / 8; n += 2) {
      uint32_t b[4];
      ldmatrix_transposed(b, other + row * Shape::kStride + 8 * n);
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        mma<T>(sums.values[slab][n], a[slab], b[0], b[1]);
        mma<T>(sums.values[slab][n + 1], a[slab], b[2], b[3]);
      }
    }
  }
}

// How the mask cuts a warp's products in one step. kOwn is the side that their rows are on.
template <class Shape, Side kOwn>
struct Mask {
  static constexpr int kQueries = kOwn == Side::kQueries ? 16 * Shape::kSlabs : Shape::kStep;
  static constexpr int kKeys = kOwn == Side::kQueries ? Shape::kStep : 16 * Shape::kSlabs;

  __device__ bool hides_all() const { return distance + kQueries <= 0 || distance - kKeys + 1 >= window; }
  __device__ bool hides_any() const { return distance - kKeys + 1 < 0 || distance + kQueries > window; }

  __device__ __forceinline__ void apply(Fragments<Shape::kSlabs, Shape::kStep>& scores) const {
    if (!hides_any()) return;
    scores.each([&](float& score, int own_row, int own_col) {
      const int lead = scores.row(own_row) - scores.col(own_col);
      const auto apart = static_cast<unsigned>(distance + (kOwn == Side::kQueries ? lead : -lead));
      if (apart >= static_cast<unsigned>(window)) score = -INFINITY;
    });
  }

  int distance;  // The first query's position less the first key's.
  int window;
};

// Applies the soft cap, if there is one, to the products, and its derivative to their gradients. The one-instruction
// tanh will not do: it errs by 5e-4, which a cap of 50 turns into 2% of a probability.
template <int kSlabs, int kCols>
__device__ __forceinline__ void cap_with_gradients(const AttentionPlan& plan, Fragments<kSlabs, kCols>& scores,
                                                   Fragments<kSlabs, kCols>& gradients) {
  if (!plan.capped) return;
  scores.each([&](float& score, int own_row, int own_col) {
    score = tanhf(plan.inner_scale * score);
    gradients(own_row, own_col) *= 1 - score * score;
  });
}

// A warp's rows of softmax(scores) v, as a running maximum and sum. Exponents are to the base 2.
template <class Shape>
struct RunningSoftmax {
  using Scores = Fragments<Shape::kSlabs, Shape::kStep>;
  static constexpr int kOwnRows = Scores::kOwnRows;

  __device__ explicit RunningSoftmax(const AttentionPlan& plan) : to_exponent(plan.outer_scale * kLog2E) {
#pragma unroll
    for (float& value : largest) value = kLowestScore;
  }

  // `scores` are capped and masked, but not yet scaled.
  template <class T>
  __device__ __forceinline__ void add(Scores& scores, const T* v_tile) {
    float kept[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float peak = scores(r, 0);
#pragma unroll
      for (int c = 1; c < Shape::kStep / kQuad; ++c) peak = fmaxf(peak, scores(r, c));
      const float previous = largest[r];
      largest[r] = fmaxf(previous, to_exponent * quad_max(peak));
      kept[r] = fast_exp2(previous - largest[r]);
      total[r] *= kept[r];
    }
    sums.each([&](float& sum, int r, int) { sum *= kept[r]; });
    scores.each([&](float& score, int r, int) {
      score = fast_exp2(to_exponent * score - largest[r]);
      total[r] += score;
    });
    add_weighted<Shape>(sums, scores, v_tile);
  }

  float to_exponent;
  Fragments<Shape::kSlabs, Shape::kCols> sums;
  float largest[kOwnRows];
  float total[kOwnRows] = {};  // This thread's share of its row's.
};

// The walk of a block of queries. A step has an early and a late half, each with its own tile of k or v, and while one
// half computes, the other's tile is on its way. Both get the step's mask, and neither runs if it hides all.
template <class Shape, bool kPaged, class T, class Early, class Late>
__device__ __forceinline__ void walk_keys(const AttentionPlan& plan, const QueryTile& queries, int warp_row,
                                          T* early_tile, Matrix<T> early_source, Early early, T* late_tile,
                                          Matrix<T> late_source, Late late) {
  const int column = plan.key_column(queries.head);
  const auto load = [&](T* tile, Matrix<T> from, int first) {
    const auto source_row = [&](int row) {
      if (!kPaged || plan.pages == nullptr) return queries.key_row(first + row);
      return op::paged_row(plan.pages, queries.key_row(min(first + row, queries.key_end - 1)));
    };
    gather_tile<Shape, Shape::kStep>(tile, queries.key_end - first, plan.head_size, from, source_row, column);
    cp_commit();
  };
  load(early_tile, early_source, queries.key_begin);
  for (int first = queries.key_begin; first < queries.key_end; first += Shape::kStep) {
    const Mask<Shape, Side::kQueries> mask{queries.position + warp_row - first, plan.window};
    const bool active = warp_row < queries.count && !mask.hides_all();
    Fragments<Shape::kSlabs, Shape::kStep> products;
    cp_wait<0>();
    __syncthreads();
    load(late_tile, late_source, first);
    if (active) early(products);
    cp_wait<0>();
    __syncthreads();
    if (first + Shape::kStep < queries.key_end) load(early_tile, early_source, first + Shape::kStep);
    if (active) late(products, mask);
  }
}

// Calls `function.operator()<T, Shape<head, compact>>()` for the smallest head that holds the attention's. A compact
// shape is for Turing's 64 KiB, so it is only built for fp16, and only where the usual one is too large. For a head
// of 512, the usual shape is for the 163 KiB of sm_80 and later data-centre GPUs, and the compact one for the others.
template <template <int, bool> class Shape, class Function>
void with_shape(const op::Attention& attention, const AttentionLimits& limits, const Function& function) {
  const auto with_head = [&]<int kHead>() {
    using Usual = Shape<kHead, false>;
    static_assert(Usual::kSharedBytes <= kSharedBytesAfterTuring);
    if (attention.k.dtype == DType::kBf16) return function.template operator()<__nv_bfloat16, Usual>();
    if constexpr (Usual::kSharedBytes > 64 << 10) {
      using Compact = Shape<kHead, true>;
      static_assert(Compact::kSharedBytes <= 64 << 10);
      if (Usual::kSharedBytes > limits.shared_bytes) return function.template operator()<__half, Compact>();
    }
    function.template operator()<__half, Usual>();
  };
  if (attention.head_size <= 64) return with_head.template operator()<64>();
  if (attention.head_size <= 80) return with_head.template operator()<80>();
  if (attention.head_size <= 96) return with_head.template operator()<96>();
  if (attention.head_size <= 128) return with_head.template operator()<128>();
  if (attention.head_size <= 256) return with_head.template operator()<256>();

  const auto with_either_type = [&]<class Chosen>() {
    if (attention.k.dtype == DType::kBf16) return function.template operator()<__nv_bfloat16, Chosen>();
    function.template operator()<__half, Chosen>();
  };
  using Usual = Shape<kMaxAttentionHeadSize, false>;
  static_assert(Usual::kSharedBytes <= 163 << 10);
  if constexpr (Usual::kSharedBytes > kSharedBytesAfterTuring) {
    using Compact = Shape<kMaxAttentionHeadSize, true>;
    static_assert(Compact::kSharedBytes <= kSharedBytesAfterTuring);
    if (Usual::kSharedBytes > limits.shared_bytes) return with_either_type.template operator()<Compact>();
  }
  with_either_type.template operator()<Usual>();
}

template <class Shape, class Kernel, class... Tensors>
void launch_flash(Kernel kernel, Side side, const op::Attention& attention, cudaStream_t stream,
                  const Tensors&... tensors) {
  for (const TileTable& table : tile_tables(attention, side, Shape::kRows)) {
    launch(kernel, table.blocks(), Shape::kThreads, Shape::kSharedBytes, stream, tensors..., attention.q, attention.k,
           attention.v, AttentionPlan(attention), table);
  }
}

}  // namespace preftune::cuda
