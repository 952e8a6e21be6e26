// Attention sinks: their merge into attention's results, and their gradient.
#include <algorithm>

#include "backend/sink_operations.h"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

// N neighbours lie in one head.
template <class T>
struct RescaleBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<float> log_sum_exp;
  Matrix<float> sinks;
  unsigned head_size;

  template <int N>
  __device__ void apply(int64_t token, int64_t col) const {
    const unsigned head = static_cast<unsigned>(col) / head_size;
    const float gap = *log_sum_exp.at(head, token) - sinks.data[head];
    const float small = expf(-fabsf(gap));
    const float share = __fdividef(gap < 0 ? small : 1.0F, 1.0F + small);
    Pack<N> values = load<N>(out.at(token, col));
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= share;
    store(out.at(token, col), values);
  }
};

struct LogSumExpBody {
  static constexpr int kWidth = kVectorWidth<float>;
  Matrix<float> log_sum_exp;
  Matrix<float> sinks;

  template <int N>
  __device__ void apply(int64_t head, int64_t token) const {
    const float sink = sinks.data[head];
    Pack<N> values = load<N>(log_sum_exp.at(head, token));
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fmaxf(values[i], sink) + log1pf(expf(-fabsf(values[i] - sink)));
    store(log_sum_exp.at(head, token), values);
  }
};

constexpr int kGradientThreads = 256;
constexpr int64_t kLeastChunkTokens = 128;
constexpr int64_t kMostChunks = 256;

struct Extents {
  int tokens;
  int chunk_tokens;
  int head_size;
};

// partial[chunk, head] = that chunk of tokens' term of the gradient. The grid is [heads, chunks].
template <int N, class T>
__global__ void __launch_bounds__(kGradientThreads)
    sink_gradient_kernel(Matrix<float> partial, Matrix<T> out_gradient, Matrix<T> out, Matrix<float> log_sum_exp,
                         Matrix<float> sinks, Extents extents) {
  const int head = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * extents.chunk_tokens;
  const int packs = extents.head_size / N;
  const int count = min(extents.chunk_tokens, extents.tokens - first) * packs;
  const float sink = sinks.data[head];
  float sum = 0;
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kGradientThreads) {
    const int token = first + i / packs;
    const int col = head * extents.head_size + i % packs * N;
    const Pack<N> values = load<N>(out.at(token, col));
    const Pack<N> gradients = load<N>(out_gradient.at(token, col));
    float dot = 0;
#pragma unroll
    for (int j = 0; j < N; ++j) dot += values[j] * gradients[j];
    sum -= expf(sink - *log_sum_exp.at(head, token)) * dot;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) *partial.at(blockIdx.y, head) = sum;
}

}  // namespace

void run(const op::MergeSinks& op, const Context& context) {
  if (op.out.empty()) return;
  expect_shape(Tensor::dense(nullptr, DType::kFp32, op.sinks.cols, op.out.rows), {op.log_sum_exp});
  with_type(op.out.dtype, [&]<class T>() {
    constexpr int kWidth = kVectorWidth<T>;
    launch_elementwise(RescaleBody<T>{op.out, op.log_sum_exp, op.sinks, static_cast<unsigned>(op.head_size())},
                       op.out.rows, op.out.cols, op.head_size() % kWidth == 0 && rows_aligned(kWidth, {op.out}),
                       context.stream);
  });
  launch_elementwise(LogSumExpBody{op.log_sum_exp, op.sinks}, {op.log_sum_exp}, {}, context.stream);
}

void run(const op::SinkGradient& op, const Context& context) {
  const op::MergeSinks& merged = op.merged;
  if (merged.out.empty()) return;
  expect_shape(merged.out, {op.out_gradient});
  const int64_t tokens = merged.out.rows;
  const int64_t chunk_tokens = std::max(kLeastChunkTokens, ceil_div(tokens, kMostChunks));
  const Tensor partial = Tensor::dense(context.scratch, DType::kFp32, ceil_div(tokens, chunk_tokens), op.gradient.cols);
  const Extents extents{static_cast<int>(tokens), static_cast<int>(chunk_tokens), static_cast<int>(merged.head_size())};
  with_type(merged.out.dtype, [&]<class T>() {
    constexpr int kWidth = kVectorWidth<T>;
    const bool vectors = extents.head_size % kWidth == 0 && rows_aligned(kWidth, {merged.out, op.out_gradient});
    launch(vectors ? sink_gradient_kernel<kWidth, T> : sink_gradient_kernel<1, T>,
           dim3(static_cast<unsigned>(partial.cols), static_cast<unsigned>(partial.rows)), kGradientThreads, 0,
           context.stream, partial, op.out_gradient, merged.out, merged.log_sum_exp, merged.sinks, extents);
  });
  sum_few_rows({op.gradient, partial}, context);
}

}  // namespace preftune::cuda
