// Flash attention's gradient for the queries. With P = exp(scores - log_sum_exp) and delta = sum(out * dout),
//   dscores = P * (dout v^T - delta),   dq = scale * dscores k.
#include "cuda/attention_flash.cuh"
#include "cuda/attention_kernels.h"

namespace preftune::cuda {
namespace {

// Two matrices of products live in registers beside the sums, so only the small heads have room for two slabs.
template <int kHeadSize, bool kCompact>
struct QueryGradientShape : HeadShape<kHeadSize> {
  static constexpr int kParts = kHeadSize == 512 ? 2 : 1;
  static constexpr int kCols = kHeadSize / kParts;
  static constexpr int kWarps = (kHeadSize >= 256 && kCompact ? 2 : 4) * kParts;
  static constexpr int kSlabs = kHeadSize <= 80 ? 2 : 1;
  static constexpr int kRows = kWarps / kParts * kSlabs * 16;
  static constexpr int kStep = kHeadSize == 512 ? 16 : (kSlabs == 2 || kHeadSize == 256 ? 32 : 64) / (kCompact ? 2 : 1);
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = 2 * (kRows + kStep) * HeadShape<kHeadSize>::kRowBytes;
};

// A quad's sum of a * b over one head.
template <class Shape, class T>
__device__ __forceinline__ float quad_dot(const T* a, const T* b, int head_size) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < Shape::kHead; first += kQuad * kChunk) {
    const int col = first + threadIdx.x % kQuad * kChunk;
    if (col >= head_size) continue;
    const Pack<kChunk> left = load<kChunk>(a + col);
    const Pack<kChunk> right = load<kChunk>(b + col);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += left[i] * right[i];
  }
  return quad_sum(sum);
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    flash_query_gradient_kernel(Matrix<T> q_gradient, Matrix<float> deltas, Matrix<T> out_gradient, Matrix<T> out,
                                Matrix<float> log_sum_exp, Matrix<T> q, Matrix<T> k, Matrix<T> v, AttentionPlan plan,
                                const __grid_constant__ TileTable table) {
  using Scores = Fragments<Shape::kSlabs, Shape::kStep>;
  constexpr int kOwnRows = Scores::kOwnRows;
  T* const q_tile = dyn_smem<T, Shape::kSharedBytes>();
  T* const gradient_tile = q_tile + Shape::kRows * Shape::kStride;
  T* const k_tile = gradient_tile + Shape::kRows * Shape::kStride;
  T* const v_tile = k_tile + Shape::kStep * Shape::kStride;
  const int warp = warp_index();
  const int warp_row = warp / Shape::kParts * 16 * Shape::kSlabs;
  const int warp_col = warp % Shape::kParts * Shape::kCols;
  T* const own_q = q_tile + warp_row * Shape::kStride;

  const QueryTile queries(plan, table);
  const int column = plan.column(queries.head);
  load_tile<Shape, Shape::kRows>(q_tile, queries.count, plan.head_size, q, queries.row, column);
  load_tile<Shape, Shape::kRows>(gradient_tile, queries.count, plan.head_size, out_gradient, queries.row, column);

  // A row past the tile's end takes the last row's values. Nothing of it is stored.
  float delta[kOwnRows];
  float normaliser[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const int row = queries.row + min(warp_row + Scores::row(r), queries.count - 1);
    delta[r] = quad_dot<Shape>(out.at(row, column), out_gradient.at(row, column), plan.head_size);
    normaliser[r] = *log_sum_exp.at(queries.head, row) * kLog2E;
    if (warp_row + Scores::row(r) < queries.count && warp_col == 0 && threadIdx.x % kQuad == 0)
      *deltas.at(queries.head, row) = delta[r];
  }

  const float to_exponent = plan.outer_scale * kLog2E;
  Fragments<Shape::kSlabs, Shape::kCols> sums;
  const auto multiply = [&](Scores& gradients) {
    gradients.each([&](float& gradient, int r, int) { gradient = -delta[r]; });
    add_products<Shape>(gradients, gradient_tile + warp_row * Shape::kStride, v_tile);
  };
  const auto weigh = [&](Scores& gradients, const Mask<Shape, Side::kQueries>& mask) {
    Scores scores;
    add_products<Shape>(scores, own_q, k_tile);
    cap_with_gradients(plan, scores, gradients);
    mask.apply(scores);
    gradients.each(
        [&](float& gradient, int r, int c) { gradient *= fast_exp2(to_exponent * scores(r, c) - normaliser[r]); });
    add_weighted<Shape>(sums, gradients, k_tile + warp_col);
  };
  walk_keys<Shape, /*kPaged=*/false>(plan, queries, warp_row, v_tile, v, multiply, k_tile, k, weigh);

  if constexpr (Shape::kParts > 1) {
    __syncthreads();  // Another warp may still be reading these rows of q.
  } else {
    __syncwarp();
  }
  stage<Shape>(own_q + warp_col, sums, plan.scale);
  __syncthreads();
  store_tile<Shape>(q_gradient, queries.row, column, q_tile, queries.count, plan.head_size);
}

}  // namespace

void flash_query_gradient(const op::AttentionBackward& backward, const AttentionLimits& limits, cudaStream_t stream) {
  with_shape<QueryGradientShape>(backward.attention, limits, [&]<class T, class Shape>() {
    launch_flash<Shape>(flash_query_gradient_kernel<T, Shape>, Side::kQueries, backward.attention, stream,
                        backward.q_gradient, backward.scratch, backward.out_gradient, backward.out,
                        backward.log_sum_exp);
  });
}

}  // namespace preftune::cuda
