// The gradients of all of a layer's A and B matrices in one launch. Each is a sum over the tokens of a narrow factor,
// [tokens, rank], times a wide one. A block takes 32 columns of one wide factor, and its warps divide the tokens.
#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/lora.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kLaneCols = 4;
constexpr int kCols = 8 * kLaneCols;
constexpr int kSharedBytes = kWarps * 16 * kCols * sizeof(float);

// One module's B.
template <class T>
struct OutputSide {
  Matrix<float> gradient{Tensor{}};
  Matrix<T> wide{Tensor{}};
  int outputs = 0;
  int first_block = 0;
};

template <class T>
struct GradientOperands {
  Matrix<float> a_gradient;
  Matrix<T> inner_gradient;
  Matrix<T> inner;
  Matrix<T> in;
  OutputSide<T> sides[op::kMostLoraModules];
  int tokens;
};

// A block's product. The result for a rank and a column goes to out[rank * rank_step + column * col_step].
template <class T>
struct Product {
  // The blocks of A come first, and there the modules that read the same columns are neighbours.
  __device__ Product(const GradientOperands<T>& op, const LoraSide<T>& lora)
      : narrow(op.inner_gradient), wide(op.in), cols(lora.inputs), scale(lora.scale), drops(lora.drops()) {
    const int block = static_cast<int>(blockIdx.x);
    const int modules = lora.inner / lora.rank;
    adapter = block % modules;
    first_col = block / modules * kCols;
    out = op.a_gradient.at(adapter * lora.rank);
    rank_step = op.a_gradient.stride;
#pragma unroll
    for (int m = 0; m < op::kMostLoraModules; ++m) {
      const OutputSide<T>& side = op.sides[m];
      if (m >= modules || block < side.first_block) break;
      narrow = op.inner;
      wide = side.wide;
      cols = side.outputs;
      scale = 1;
      drops = false;
      adapter = m;
      first_col = (block - side.first_block) * kCols;
      out = side.gradient.data;
      rank_step = 1;
      col_step = side.gradient.stride;
    }
    narrow.data += adapter * lora.rank;
  }

  Matrix<T> narrow;
  Matrix<T> wide;
  int cols;
  float scale;
  bool drops;
  int adapter;  // Its module. nvcc takes a line that starts with that word for a directive.
  int first_col;
  float* out;
  int64_t rank_step;
  int64_t col_step = 1;
};

// One element of each of two words, side by side.
__device__ __forceinline__ uint32_t paired(uint32_t first, uint32_t second, int element) {
  return element == 0 ? (first & 0xFFFFU) | second << 16 : first >> 16 | (second & 0xFFFF0000U);
}

// Of 16 tokens, lane 4g + q loads numbers 4q to 4q + 3. In each it has columns 4g to 4g + 3, and of each slab of 16
// ranks, numbers 2g and 2g + 1. So row r of mma's result is rank 2 (r % 8) + r / 8, and column n of tile j is 4n + j.
template <class T, int kSlabs, int kSteps>
__global__ void __launch_bounds__(kThreads, 2) lora_gradients_kernel(GradientOperands<T> op, LoraSide<T> lora) {
  const Product<T> product(op, lora);
  const uint32_t seed = lora.seed_of(product.adapter);
  const int warp = warp_index();
  const int col = product.first_col + kLaneCols * lane_g();

  float sums[kSlabs][kLaneCols][4] = {};
  for (int first = warp * kSteps * 16; first < op.tokens; first += kWarps * kSteps * 16) {
    const auto token_of = [&](int step, int i) { return first + 16 * step + 4 * lane_q() + i; };
    Words<2> wide[kSteps][4];
    uint32_t narrow[kSteps][kSlabs][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = token_of(step, i);
        wide[step][i] = load_words<2>(product.wide.at(token, col), token < op.tokens && col < product.cols);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const int rank = 16 * slab + 2 * lane_g();
          narrow[step][slab][i] =
              load_words<1>(product.narrow.at(token, rank), token < op.tokens && rank < lora.rank).elements[0];
        }
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Words<2>(&x)[4] = wide[step];
      if (product.drops) {
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = lora.dropped(x[i], seed, lora.key_of(token_of(step, i), op.tokens), col);
      }
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (16 * slab >= lora.rank) break;
        const uint32_t (&n)[4] = narrow[step][slab];
        const uint32_t left[4] = {paired(n[0], n[1], 0), paired(n[0], n[1], 1), paired(n[2], n[3], 0),
                                  paired(n[2], n[3], 1)};
#pragma unroll
        for (int j = 0; j < kLaneCols; ++j) {
          mma<T>(sums[slab][j], left, paired(x[0].elements[j / 2], x[1].elements[j / 2], j % 2),
                 paired(x[2].elements[j / 2], x[3].elements[j / 2], j % 2));
        }
      }
    }
  }

  float* const shared = dyn_smem<float, kSharedBytes>();
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (16 * slab >= lora.rank) break;
    const float (&own)[kLaneCols][4] = sums[slab];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      store_anywhere(shared + (warp * 16 + 2 * lane_g() + i / 2) * kCols + kLaneCols * (2 * lane_q() + i % 2),
                     Pack<kLaneCols>{own[0][i], own[1][i], own[2][i], own[3][i]});
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < 16 * kCols; i += kThreads) {
      const int rank = 16 * slab + i / kCols;
      const int column = product.first_col + i % kCols;
      if (rank >= lora.rank || column >= product.cols) continue;
      float total = 0;
      for (int other = 0; other < kWarps; ++other) total += shared[other * 16 * kCols + i];
      product.out[rank * product.rank_step + column * product.col_step] += product.scale * total;
    }
    __syncthreads();
  }
}

}  // namespace

void run(const op::LoraGradients& op, const Context& context) {
  if (op.inner.empty()) return;
  const int64_t tokens = op.in.rows;
  expect_shape(op.lora.a, {op.a_gradient});
  expect_shape(Tensor::dense(nullptr, op.in.dtype, tokens, op.lora.a.rows), {op.inner, op.inner_gradient});
  expect_shape(Tensor::dense(nullptr, op.in.dtype, tokens, op.lora.a.cols), {op.in});
  with_lora_type({op.inner, op.inner_gradient, op.in}, [&]<class T>() {
    GradientOperands<T> operands{op.a_gradient, op.inner_gradient, op.inner, op.in, {}, static_cast<int>(tokens)};
    auto blocks = static_cast<int>(ceil_div(op.in.cols, kCols)) * op.lora.modules();
    for (int m = 0; m < op.lora.modules(); ++m) {
      const Tensor& wide = op.out_gradients[m];
      expect_chunks({wide});
      expect_shape(Tensor::dense(nullptr, wide.dtype, tokens, wide.cols), {wide});
      expect_shape(Tensor::dense(nullptr, DType::kFp32, wide.cols, op.lora.rank), {op.b_gradients[m]});
      operands.sides[m] = {op.b_gradients[m], wide, static_cast<int>(wide.cols), blocks};
      blocks += static_cast<int>(ceil_div(wide.cols, kCols));
    }
    const auto kernel =
        op.lora.rank <= 16 ? lora_gradients_kernel<T, 1, 3> : lora_gradients_kernel<T, op::kMostLoraRank / 16, 1>;
    launch(kernel, blocks, kThreads, kSharedBytes, context.stream, operands, LoraSide<T>(op.lora));
  });
}

}  // namespace preftune::cuda
