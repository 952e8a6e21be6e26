// Flash attention's forward pass: out = softmax(scores) v, with the softmax kept as a running maximum and sum.
#include "cuda/attention_flash.cuh"
#include "cuda/attention_kernels.h"

namespace preftune::cuda {
namespace {

// With two slabs, each fragment of k and v that leaves shared memory serves two products. The sums of a head of 256
// leave registers for only one, and at 128 the scores of 64 keys would spill.
template <int kHeadSize, bool kCompact>
struct ForwardShape : HeadShape<kHeadSize> {
  static constexpr int kParts = kHeadSize == 512 ? 2 : 1;
  static constexpr int kCols = kHeadSize / kParts;
  static constexpr int kWarps = 4 * kParts;
  static constexpr int kSlabs = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kRows = kWarps / kParts * kSlabs * 16;
  static constexpr int kStep = kHeadSize <= 96 ? 64 : kHeadSize == 128 ? 48 : kCompact || kHeadSize == 512 ? 16 : 32;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = (kRows + 2 * kStep) * HeadShape<kHeadSize>::kRowBytes;
  static constexpr bool kPaged = kHeadSize != 128;
};

// At a head of 128, only a shorter step leaves registers for the page table.
struct PagedShape : ForwardShape<128, false> {
  static constexpr int kStep = 32;
  static constexpr bool kPaged = true;
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    flash_forward_kernel(Matrix<T> out, Matrix<float> log_sum_exp, Matrix<T> q, Matrix<T> k, Matrix<T> v,
                         AttentionPlan plan, const __grid_constant__ TileTable table) {
  using Scores = Fragments<Shape::kSlabs, Shape::kStep>;
  constexpr int kOwnRows = Scores::kOwnRows;
  T* const q_tile = dyn_smem<T, Shape::kSharedBytes>();
  T* const k_tile = q_tile + Shape::kRows * Shape::kStride;
  T* const v_tile = k_tile + Shape::kStep * Shape::kStride;
  const int warp = warp_index();
  const int warp_row = warp / Shape::kParts * 16 * Shape::kSlabs;
  const int warp_col = warp % Shape::kParts * Shape::kCols;
  T* const own_q = q_tile + warp_row * Shape::kStride;

  const QueryTile queries(plan, table);
  load_tile<Shape, Shape::kRows>(q_tile, queries.count, plan.head_size, q, queries.row, plan.column(queries.head));

  RunningSoftmax<Shape> softmax(plan);
  const auto multiply = [&](Scores& scores) { add_products<Shape>(scores, own_q, k_tile); };
  const auto weigh = [&](Scores& scores, const Mask<Shape, Side::kQueries>& mask) {
    if (plan.capped) scores.each([&](float& score, int, int) { score = tanhf(plan.inner_scale * score); });
    mask.apply(scores);
    softmax.add(scores, v_tile + warp_col);
  };
  walk_keys<Shape, Shape::kPaged>(plan, queries, warp_row, k_tile, k, multiply, v_tile, v, weigh);

  float inverse[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const float row_total = quad_sum(softmax.total[r]);
    inverse[r] = __fdividef(1, row_total);
    const int row = warp_row + Scores::row(r);
    if (row < queries.count && warp_col == 0 && threadIdx.x % kQuad == 0) {
      *log_sum_exp.at(queries.head, queries.row + row) = softmax.largest[r] * (1 / kLog2E) + __logf(row_total);
    }
  }
  softmax.sums.each([&](float& sum, int r, int) { sum *= inverse[r]; });
  stage<Shape>(own_q + warp_col, softmax.sums, 1);  // The walk's last barrier came after the last read of q.
  __syncthreads();
  store_tile<Shape>(out, queries.row, plan.column(queries.head), q_tile, queries.count, plan.head_size);
}

}  // namespace

void flash_forward(const op::AttentionForward& forward, const AttentionLimits& limits, cudaStream_t stream) {
  const auto start = [&]<class T, class Shape>() {
    launch_flash<Shape>(flash_forward_kernel<T, Shape>, Side::kQueries, forward.attention, stream, forward.out,
                        forward.log_sum_exp);
  };
  with_shape<ForwardShape>(forward.attention, limits, [&]<class T, class Shape>() {
    if (!Shape::kPaged && !forward.attention.pages.empty()) return start.template operator()<T, PagedShape>();
    start.template operator()<T, Shape>();
  });
}

}  // namespace preftune::cuda
