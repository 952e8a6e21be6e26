// LoRA's projection to its ranks, with dropout. A block takes a few tokens and ranks, and its warps divide the sum.
#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/lora.cuh"

namespace preftune::cuda {
namespace {

// A quad loads so many columns of a row, 16 bytes a lane.
constexpr int kStep = kQuad * kChunk;
// With fewer tokens, as in a decode step, the time is that of a block's chain of loads.
constexpr int64_t kManyTokens = 1024;

// Slabs of 16 tokens, and tiles of 8 ranks. kSteps are loaded before the first is multiplied.
template <int kSlabCount, int kTileCount, int kWarpCount, int kStepCount>
struct ProjectShape {
  static constexpr int kSlabs = kSlabCount;
  static constexpr int kTiles = kTileCount;
  static constexpr int kWarps = kWarpCount;
  static constexpr int kSteps = kStepCount;
  static constexpr int kTokens = 16 * kSlabs;
  static constexpr int kRanks = 8 * kTiles;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = kWarps * kTokens * kRanks * sizeof(float);
};

// Neighbouring blocks take the same tokens.
template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 512 / Shape::kThreads)
    lora_project_kernel(Matrix<T> inner, Matrix<T> copy, Matrix<T> in, LoraSide<T> lora, int tokens) {
  constexpr int kOwnRows = 2 * Shape::kSlabs;
  const int across = (lora.inner + Shape::kRanks - 1) / Shape::kRanks;
  const int first_token = static_cast<int>(blockIdx.x) / across * Shape::kTokens;
  const int first_rank = static_cast<int>(blockIdx.x) % across * Shape::kRanks;
  const int warp = warp_index();
  const auto token_of = [&](int own_row) { return first_token + 8 * own_row + lane_g(); };
  uint32_t keys[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) keys[r] = lora.key_of(token_of(r), tokens);

  float sums[Shape::kSlabs][Shape::kTiles][4] = {};
  for (int first = warp * Shape::kSteps * kStep; first < lora.inputs; first += Shape::kWarps * Shape::kSteps * kStep) {
    const auto col_of = [&](int step) { return first + step * kStep + lane_q() * kChunk; };
    Words<4> x[Shape::kSteps][kOwnRows];
    Words<4> a[Shape::kSteps][Shape::kTiles];
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
      const int col = col_of(step);
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r)
        x[step][r] = load_words<4>(in.at(token_of(r), col), col < lora.inputs && token_of(r) < tokens);
#pragma unroll
      for (int tile = 0; tile < Shape::kTiles; ++tile) {
        const int rank = first_rank + 8 * tile + lane_g();
        a[step][tile] = load_words<4>(lora.a.at(rank, col), col < lora.inputs && rank < lora.inner);
      }
    }
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        Words<4> upper = x[step][2 * slab];
        Words<4> lower = x[step][2 * slab + 1];
        int next_module = lora.drops() ? 0 : lora.inner;  // The first rank that needs another mask.
#pragma unroll
        for (int tile = 0; tile < Shape::kTiles; ++tile) {
          const int rank = first_rank + 8 * tile;
          if (rank >= lora.inner) break;
          if (rank >= next_module) {
            const int module = rank / lora.rank;
            const uint32_t seed = lora.seed_of(module);
            next_module = (module + 1) * lora.rank;
            upper = lora.dropped(x[step][2 * slab], seed, keys[2 * slab], col_of(step));
            lower = lora.dropped(x[step][2 * slab + 1], seed, keys[2 * slab + 1], col_of(step));
          }
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            mma<T>(sums[slab][tile],
                   {upper.elements[i], lower.elements[i], upper.elements[i + 1], lower.elements[i + 1]},
                   a[step][tile].elements[i], a[step][tile].elements[i + 1]);
          }
        }
      }
    }
  }

  float* const shared = dyn_smem<float, Shape::kSharedBytes>();
  const auto of_warp = [&](int which, int token, int rank) {
    return shared + (which * Shape::kTokens + token) * Shape::kRanks + rank;
  };
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
    for (int tile = 0; tile < Shape::kTiles; ++tile) {
      const float (&four)[4] = sums[r / 2][tile];
      store_anywhere(of_warp(warp, 8 * r + lane_g(), 8 * tile + 2 * lane_q()),
                     Pack<2>{four[r % 2 * 2], four[r % 2 * 2 + 1]});
    }
  }
  __syncthreads();
  for (int i = 2 * static_cast<int>(threadIdx.x); i < Shape::kTokens * Shape::kRanks; i += 2 * Shape::kThreads) {
    const int token = first_token + i / Shape::kRanks;
    const int rank = first_rank + i % Shape::kRanks;
    if (token >= tokens || rank >= lora.inner) continue;
    Pack<2> total{};
    for (int other = 0; other < Shape::kWarps; ++other) {
      const Pack<2> part = load<2>(of_warp(other, 0, i));
      total = {total[0] + part[0], total[1] + part[1]};
    }
    total = {lora.scale * total[0], lora.scale * total[1]};
    store(inner.at(token, rank), total);
    if (copy.data != nullptr) store(copy.at(token, rank), total);
  }
}

template <class T, class Shape>
void launch_project(const op::LoraProject& op, cudaStream_t stream) {
  const int64_t blocks = ceil_div(op.in.rows, Shape::kTokens) * ceil_div(op.inner.cols, Shape::kRanks);
  launch(lora_project_kernel<T, Shape>, static_cast<unsigned>(blocks), Shape::kThreads, Shape::kSharedBytes, stream,
         op.inner, op.copy, op.in, LoraSide<T>(op.lora), static_cast<int>(op.in.rows));
}

}  // namespace

void run(const op::LoraProject& op, const Context& context) {
  if (op.inner.empty()) return;
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.in.rows, op.lora.a.rows), {op.inner, op.copy});
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.inner.rows, op.lora.a.cols), {op.in});
  with_lora_type({op.inner, op.copy, op.in, op.lora.a}, [&]<class T>() {
    if (op.in.rows < kManyTokens) return launch_project<T, ProjectShape<1, 1, 16, 4>>(op, context.stream);
    if (op.inner.cols <= 16) return launch_project<T, ProjectShape<2, 2, 8, 2>>(op, context.stream);
    launch_project<T, ProjectShape<2, 4, 8, 1>>(op, context.stream);
  });
}

}  // namespace preftune::cuda
