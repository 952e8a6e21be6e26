// The softmax over a share of the vocabulary: its statistics in one reading of the logits, and its gradient.
#include <cmath>

#include "cuda/counted_logit.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/read_floats.cuh"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

// The largest value so far and, with gap = value - largest, the sums of exp(gap) and of gap * exp(gap).
struct RunningSoftmax {
  Counting counting;
  float largest = -INFINITY;
  float sum = 0;
  float weighted = 0;

  // Never -infinity, which would give NaN when subtracted from itself or multiplied by its exponential.
  __device__ float gap(float value) const {
    constexpr float kVanishing = -200;
    const float difference = value - (largest == -INFINITY ? 0 : largest);
    return difference < kVanishing ? kVanishing : difference;
  }

  __device__ void raise_to(float value) {
    const float before = largest;
    largest = fmaxf(largest, value);
    const float drop = gap(before);
    const float factor = expf(drop);
    weighted = factor * (weighted + drop * sum);
    sum *= factor;
  }

  template <int N>
  __device__ void add(Pack<N> values) {
    counting.apply(values);
    float top = values[0];
#pragma unroll
    for (int i = 1; i < N; ++i) top = fmaxf(top, values[i]);
    raise_to(top);
    float terms = 0;
    float weighted_terms = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float below = gap(values[i]);
      const float term = expf(below);
      terms += term;
      weighted_terms += below * term;
    }
    sum += terms;
    weighted += weighted_terms;
  }
};

// One block a row.
__global__ void __launch_bounds__(kMaxRowThreads)
    statistics_kernel(Matrix<float> out, Matrix<float> logits, Matrix<int32_t> labels, int64_t cols,
                      Counting counting) {
  const int64_t row = blockIdx.x;
  RunningSoftmax softmax{counting};
  if (cols > 0) read_floats(logits.at(row), cols, threadIdx.x, blockDim.x, softmax);
  softmax.raise_to(block_max(softmax.largest));
  const float sum = block_sum(softmax.sum);
  const float weighted = block_sum(softmax.weighted);
  if (threadIdx.x != 0) return;
  const int32_t label = labels.data[row];
  Pack<1> of_label = label < 0 ? Pack<1>{} : load<1>(logits.at(row, label));
  counting.apply(of_label);
  float* result = out.at(row);
  result[op::LogitStatistics::kLargest] = softmax.largest;
  result[op::LogitStatistics::kSumOfExponentials] = sum;
  result[op::LogitStatistics::kLabelLogit] = of_label[0];
  result[op::LogitStatistics::kWeightedLogits] = weighted;
}

template <class T>
struct GradientBody {
  static constexpr int kWidth = kVectorWidth<T, float>;
  Matrix<T> out;
  Matrix<float> logits;
  Matrix<int32_t> labels;
  Matrix<float> log_sum_exp;
  Matrix<float> weights;
  Counting counting;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> values = load<N>(logits.at(row, col));
    const int64_t label = labels.data[row] - col;
    const float normaliser = log_sum_exp.data[row];
    const float weight = weights.data[row];
    const Pack<N> slopes = counting.apply(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = weight * slopes[i] * ((i == label ? 1.0F : 0.0F) - expf(values[i] - normaliser));
    }
    store(out.at(row, col), values);
  }
};

}  // namespace

void run(const op::LogitStatistics& op, const Context& context) {
  if (op.out.empty()) return;
  launch(statistics_kernel, static_cast<unsigned>(op.out.rows), threads_for_row(op.logits.cols / kFloatsInBatch), 0,
         context.stream, op.out, op.logits, op.labels, op.logits.cols, Counting(op.soft_cap, op.scale));
}

void run(const op::LogitGradient& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    const GradientBody<T> body{op.out,         op.logits,  op.labels,
                               op.log_sum_exp, op.weights, Counting(op.soft_cap, op.scale)};
    launch_elementwise(body, {op.out, op.logits}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
