// Flash attention's gradients for the keys and values. Here the scores are transposed, a key to a row. With
// P = exp(scores - log_sum_exp) and the deltas that the queries' pass has left,
//   dv = P dout,   dscores = P * (v dout^T - delta),   dk = scale * dscores q.
#include "cuda/attention_flash.cuh"
#include "cuda/attention_kernels.h"

namespace preftune::cuda {
namespace {

// Two sums of 256 columns are more than a warp's registers. So from there on, each warp keeps 128 columns of both.
template <int kHeadSize, bool kCompact>
struct KeyGradientShape : HeadShape<kHeadSize> {
  static constexpr int kParts = kHeadSize >= 256 ? kHeadSize / 128 : 1;
  static constexpr int kCols = kHeadSize / kParts;
  static constexpr int kSlabs = 1;
  static constexpr int kRows = kHeadSize >= 256 && kCompact ? 16 : kHeadSize == 512 ? 32 : 64;
  static constexpr int kStep = kHeadSize >= 256 || kCompact ? 16 : kHeadSize == 64 ? 64 : 32;
  static constexpr int kThreads = kRows / 16 * kParts * kLanes;
  static constexpr int kSharedBytes = (2 * kRows + 4 * kStep) * HeadShape<kHeadSize>::kRowBytes;
};

// These ride in the spare chunk of a query's row. At a head of 256, sm_86 has no other byte left.
struct QueryStatistics {
  float log_sum_exp;
  float delta;
};

template <class Shape, class T>
__device__ __forceinline__ QueryStatistics& statistics_of(T* q_tile, int row) {
  return *reinterpret_cast<QueryStatistics*>(q_tile + row * Shape::kStride + Shape::kHead);
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    flash_key_gradient_kernel(Matrix<T> k_gradient, Matrix<T> v_gradient, Matrix<float> deltas, Matrix<T> out_gradient,
                              Matrix<float> log_sum_exp, Matrix<T> q, Matrix<T> k, Matrix<T> v, AttentionPlan plan,
                              const __grid_constant__ TileTable table) {
  using Scores = Fragments<Shape::kSlabs, Shape::kStep>;
  constexpr int kStepSize = Shape::kStep * Shape::kStride;
  T* const k_tile = dyn_smem<T, Shape::kSharedBytes>();
  T* const v_tile = k_tile + Shape::kRows * Shape::kStride;
  T* const buffers = v_tile + Shape::kRows * Shape::kStride;  // Twice a step of q and a step of dout.
  const int warp = warp_index();
  const int warp_row = warp / Shape::kParts * 16;
  const int warp_col = warp % Shape::kParts * Shape::kCols;
  T* const own_k = k_tile + warp_row * Shape::kStride;
  T* const own_v = v_tile + warp_row * Shape::kStride;

  const KeyTile keys(plan, table);
  load_tile<Shape, Shape::kRows>(k_tile, keys.count, plan.head_size, k, keys.row, plan.column(keys.head));
  load_tile<Shape, Shape::kRows>(v_tile, keys.count, plan.head_size, v, keys.row, plan.column(keys.head));

  // A query past the run's end is all zeros, which add nothing to either sum and so need no mask.
  QueryWalk walk(plan, keys);
  const auto load_step = [&](T* q_tile) {
    if (!walk.done()) {
      const int column = plan.column(walk.head);
      load_tile<Shape, Shape::kStep>(q_tile, walk.remaining, plan.head_size, q, walk.row, column);
      load_tile<Shape, Shape::kStep>(q_tile + kStepSize, walk.remaining, plan.head_size, out_gradient, walk.row,
                                     column);
      if (const int row = threadIdx.x; row < Shape::kStep) {
        QueryStatistics& statistics = statistics_of<Shape>(q_tile, row);
        cp_async<4>(&statistics.log_sum_exp, log_sum_exp.at(walk.head, walk.row + row), row < walk.remaining);
        cp_async<4>(&statistics.delta, deltas.at(walk.head, walk.row + row), row < walk.remaining);
      }
    }
    cp_commit();
  };
  load_step(buffers);

  const float to_exponent = plan.outer_scale * kLog2E;
  Fragments<Shape::kSlabs, Shape::kCols> k_sums;
  Fragments<Shape::kSlabs, Shape::kCols> v_sums;
  for (int buffer = 0; !walk.done(); buffer ^= 1) {
    T* const q_tile = buffers + buffer * 2 * kStepSize;
    const T* const gradient_tile = q_tile + kStepSize;
    const Mask<Shape, Side::kKeys> mask{walk.position - keys.position - warp_row, plan.window};
    walk.advance(plan, keys, Shape::kStep);
    cp_wait<0>();
    __syncthreads();
    load_step(buffers + (buffer ^ 1) * 2 * kStepSize);
    if (warp_row >= keys.count || mask.hides_all()) continue;

    Scores scores;
    Scores gradients;
    gradients.each(
        [&](float& gradient, int, int c) { gradient = -statistics_of<Shape>(q_tile, Scores::col(c)).delta; });
    add_products<Shape>(scores, own_k, q_tile);
    add_products<Shape>(gradients, own_v, gradient_tile);
    cap_with_gradients(plan, scores, gradients);
    mask.apply(scores);
    scores.each([&](float& score, int r, int c) {
      score = fast_exp2(to_exponent * score - statistics_of<Shape>(q_tile, Scores::col(c)).log_sum_exp * kLog2E);
      gradients(r, c) *= score;
    });
    add_weighted<Shape>(v_sums, scores, gradient_tile + warp_col);
    add_weighted<Shape>(k_sums, gradients, q_tile + warp_col);
  }

  cp_wait<0>();  // If no query head uses these keys, their tiles are still on their way.
  __syncthreads();
  stage<Shape>(own_k + warp_col, k_sums, plan.scale);
  stage<Shape>(own_v + warp_col, v_sums, 1);
  __syncthreads();
  store_tile<Shape>(k_gradient, keys.row, plan.column(keys.head), k_tile, keys.count, plan.head_size);
  store_tile<Shape>(v_gradient, keys.row, plan.column(keys.head), v_tile, keys.count, plan.head_size);
}

}  // namespace

void flash_key_gradient(const op::AttentionBackward& backward, const AttentionLimits& limits, cudaStream_t stream) {
  with_shape<KeyGradientShape>(backward.attention, limits, [&]<class T, class Shape>() {
    launch_flash<Shape>(flash_key_gradient_kernel<T, Shape>, Side::kKeys, backward.attention, stream,
                        backward.k_gradient, backward.v_gradient, backward.scratch, backward.out_gradient,
                        backward.log_sum_exp);
  });
}

}  // namespace preftune::cuda
