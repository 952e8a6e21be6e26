// LoRA's term of the input's gradient, with each module's dropout, in one pass over that gradient. A warp takes 16
// tokens and 32 columns at a time, of which a lane has 8 neighbours in each of two rows.
#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/lora.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSlabs = 2;
constexpr int kTokens = 16 * kSlabs;
constexpr int kWarpCols = kQuad * kChunk;
constexpr int kTiles = kWarpCols / 8;

// Column n of tile j stands for the warp's column 8 (n / 2) + 2j + n % 2, so that a lane's results are neighbours.
template <class T>
__global__ void __launch_bounds__(kWarps* kLanes, 2)
    lora_input_gradient_kernel(Matrix<T> in_gradient, Matrix<T> inner_gradient, LoraSide<T> lora, int tokens) {
  const int first_col = (static_cast<int>(blockIdx.y) * kWarps + warp_index()) * kWarpCols;
  if (first_col >= lora.inputs) return;
  const int col = first_col + lane_q() * kChunk;
  const int factor_col = first_col + lane_g() / 2 * kChunk + lane_g() % 2;
  const auto token_of = [&](int own_row) { return static_cast<int>(blockIdx.x) * kTokens + 8 * own_row + lane_g(); };
  const auto has = [&](int own_row) { return token_of(own_row) < tokens && col < lora.inputs; };

  Pack<kChunk> totals[2 * kSlabs] = {};
#pragma unroll
  for (int r = 0; r < 2 * kSlabs; ++r) {
    if (has(r)) totals[r] = load<kChunk>(in_gradient.at(token_of(r), col));
  }
  for (int begin = 0; begin < lora.inner; begin += lora.rank) {
    float sums[kSlabs][kTiles][4] = {};
    for (int first = 0; first < lora.rank; first += 16) {
      uint32_t left[kSlabs][4];
      uint32_t right[kTiles][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool has_ranks = first + 8 * half < lora.rank;
        const int rank = begin + first + 8 * half + 2 * lane_q();
#pragma unroll
        for (int r = 0; r < 2 * kSlabs; ++r) {
          left[r / 2][2 * half + r % 2] =
              load_words<1>(inner_gradient.at(token_of(r), rank), has_ranks && token_of(r) < tokens).elements[0];
        }
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const auto* pair = reinterpret_cast<const uint16_t*>(lora.a.at(rank, factor_col + 2 * tile));
          right[tile][half] = has_ranks && factor_col < lora.inputs ? pair[0] | uint32_t{pair[lora.a.stride]} << 16 : 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kSlabs * kTiles; ++i)
        mma<T>(sums[i / kTiles][i % kTiles], left[i / kTiles], right[i % kTiles][0], right[i % kTiles][1]);
    }
    const uint32_t seed = lora.seed_of(begin / lora.rank);
#pragma unroll
    for (int r = 0; r < 2 * kSlabs; ++r) {
      const uint32_t key = lora.key_of(token_of(r), tokens);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (!lora.drops() || lora.keeps(seed, key, col + i))
          totals[r][i] += lora.scale * sums[r / 2][i / 2][r % 2 * 2 + i % 2];
      }
    }
  }
#pragma unroll
  for (int r = 0; r < 2 * kSlabs; ++r) {
    if (has(r)) store(in_gradient.at(token_of(r), col), totals[r]);
  }
}

}  // namespace

void run(const op::LoraInputGradient& op, const Context& context) {
  if (op.in_gradient.empty()) return;
  const int64_t tokens = op.in_gradient.rows;
  expect_shape(Tensor::dense(nullptr, op.in_gradient.dtype, tokens, op.lora.a.rows), {op.inner_gradient});
  expect_shape(Tensor::dense(nullptr, op.in_gradient.dtype, tokens, op.lora.a.cols), {op.in_gradient});
  with_lora_type({op.in_gradient, op.inner_gradient, op.lora.a}, [&]<class T>() {
    const dim3 grid(ceil_div(tokens, kTokens), ceil_div(op.in_gradient.cols, kWarps * kWarpCols));
    launch(lora_input_gradient_kernel<T>, grid, kWarps * kLanes, 0, context.stream, op.in_gradient, op.inner_gradient,
           LoraSide<T>(op.lora), static_cast<int>(tokens));
  });
}

}  // namespace preftune::cuda
