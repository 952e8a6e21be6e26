// The residual sum and its RMS norm, fused. A block goes over a row twice, once for a sum and once for the result.
// Each thread has the same columns both times, so the second reading comes from the cache and operands may alias.
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWidth = kVectorWidth<float>;

template <class T>
struct ForwardOperands {
  Matrix<T> out;
  Matrix<float> inverse_scale;
  Matrix<float> sum;
  Matrix<float> residual;
  Matrix<T> branch;
  Matrix<float> weight;
  int64_t cols;
  float epsilon;
};

// One block a row.
template <int N, class T>
__global__ void __launch_bounds__(kMaxRowThreads) norm_forward_kernel(ForwardOperands<T> op) {
  const int64_t row = blockIdx.x;
  const bool has_branch = op.branch.data != nullptr;
  const bool sum_changes = has_branch || op.sum.data != op.residual.data;
  float squares = 0;
  for (int64_t col = threadIdx.x * N; col < op.cols; col += blockDim.x * N) {
    Pack<N> sum = load<N>(op.residual.at(row, col));
    const Pack<N> branch = has_branch ? load<N>(op.branch.at(row, col)) : Pack<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum[i] += branch[i];
      squares += sum[i] * sum[i];
    }
    if (sum_changes) store(op.sum.at(row, col), sum);
  }
  const float scale = rsqrtf(block_sum(squares) / static_cast<float>(op.cols) + op.epsilon);
  if (threadIdx.x == 0) op.inverse_scale.data[row] = scale;

  for (int64_t col = threadIdx.x * N; col < op.cols; col += blockDim.x * N) {
    Pack<N> out = load<N>(op.sum.at(row, col));
    const Pack<N> weight = load<N>(op.weight.at(0, col));
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = out[i] * scale * weight[i];
    store(op.out.at(row, col), out);
  }
}

// The weight's gradient is summed in two stages: by each block over its rows, and then over the blocks.
constexpr int64_t kMostBlocks = 1024;
constexpr int64_t kLeastBlockRows = 4;
// A longer row of sums would leave room for too few blocks, so it is kept in the scratch memory throughout.
constexpr int64_t kMostSharedBytes = 32 << 10;

template <class T>
struct BackwardOperands {
  Matrix<float> residual_gradient;
  Matrix<T> branch_gradient;
  Matrix<float> block_sums;  // [blocks, cols]
  Matrix<T> out_gradient;
  Matrix<float> sum;
  Matrix<float> inverse_scale;
  Matrix<float> weight;
  int64_t rows;
  int64_t cols;
  bool sums_in_shared;
};

// With the normalised row y = scale * sum, and h = weight * out_gradient: the gradient is scale (h - y mean(h y)).
template <int N, class T>
__global__ void __launch_bounds__(kMaxRowThreads) norm_backward_kernel(BackwardOperands<T> op) {
  const int64_t first_col = threadIdx.x * N;
  const int64_t step = blockDim.x * N;
  float* weight_sums = op.sums_in_shared ? dyn_smem<float>() : op.block_sums.at(blockIdx.x);
  for (int64_t col = first_col; col < op.cols; col += step) store_anywhere(weight_sums + col, Pack<N>{});

  for (int64_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
    const float scale = op.inverse_scale.data[row];
    float dot = 0;
    for (int64_t col = first_col; col < op.cols; col += step) {
      const Pack<N> incoming = load<N>(op.out_gradient.at(row, col));
      const Pack<N> sum = load<N>(op.sum.at(row, col));
      const Pack<N> weight = load<N>(op.weight.at(0, col));
      Pack<N> sums = load<N>(weight_sums + col);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float term = incoming[i] * (sum[i] * scale);
        sums[i] += term;
        dot += term * weight[i];
      }
      store_anywhere(weight_sums + col, sums);
    }
    const float mean = block_sum(dot) / static_cast<float>(op.cols);

    for (int64_t col = first_col; col < op.cols; col += step) {
      Pack<N> gradient = load<N>(op.residual_gradient.at(row, col));
      const Pack<N> incoming = load<N>(op.out_gradient.at(row, col));
      const Pack<N> sum = load<N>(op.sum.at(row, col));
      const Pack<N> weight = load<N>(op.weight.at(0, col));
#pragma unroll
      for (int i = 0; i < N; ++i) gradient[i] += scale * (incoming[i] * weight[i] - sum[i] * scale * mean);
      store(op.residual_gradient.at(row, col), gradient);
      if (op.branch_gradient.data != nullptr) store(op.branch_gradient.at(row, col), gradient);
    }
  }

  if (!op.sums_in_shared) return;
  for (int64_t col = first_col; col < op.cols; col += step) {
    store(op.block_sums.at(blockIdx.x, col), load<N>(weight_sums + col));
  }
}

}  // namespace

void run(const op::NormForward& op, const Context& context) {
  if (op.out.empty()) return;
  expect_shape(op.out, {op.sum, op.residual, op.branch});
  const int64_t cols = op.out.cols;
  const bool vectors = cols % kWidth == 0 && rows_aligned(kWidth, {op.out, op.sum, op.residual, op.branch, op.weight});
  with_type(op.out.dtype, [&]<class T>() {
    launch(vectors ? norm_forward_kernel<kWidth, T> : norm_forward_kernel<1, T>, static_cast<unsigned>(op.out.rows),
           threads_for_row(cols / kWidth), 0, context.stream,
           ForwardOperands<T>{op.out, op.inverse_scale, op.sum, op.residual, op.branch, op.weight, cols, op.epsilon});
  });
}

void run(const op::NormBackward& op, const Context& context) {
  if (op.sum.empty()) return;
  expect_shape(op.sum, {op.residual_gradient, op.branch_gradient, op.out_gradient});
  const int64_t rows = op.sum.rows;
  const int64_t cols = op.sum.cols;
  const int64_t row_bytes = op.weight_gradient.bytes();
  const int64_t blocks = std::min({ceil_div(rows, kLeastBlockRows), kMostBlocks, kScratchBytes / row_bytes});
  const Tensor block_sums = Tensor::dense(context.scratch, DType::kFp32, blocks, cols);
  const bool in_shared = row_bytes <= kMostSharedBytes;
  const bool vectors = cols % kWidth == 0 && rows_aligned(kWidth, {op.residual_gradient, op.branch_gradient,
                                                                   op.out_gradient, op.sum, op.weight});
  with_type(op.out_gradient.dtype, [&]<class T>() {
    launch(vectors ? norm_backward_kernel<kWidth, T> : norm_backward_kernel<1, T>, static_cast<unsigned>(blocks),
           threads_for_row(cols / kWidth), in_shared ? row_bytes : 0, context.stream,
           BackwardOperands<T>{op.residual_gradient, op.branch_gradient, block_sums, op.out_gradient, op.sum,
                               op.inverse_scale, op.weight, rows, cols, in_shared});
  });
  sum_few_rows({op.weight_gradient, block_sums}, context);
}

}  // namespace preftune::cuda
