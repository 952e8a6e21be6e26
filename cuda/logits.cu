// The softmax over a share of the vocabulary: its statistics in one reading of the logits, and its gradient.
#include <cmath>

#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

// z becomes limit * tanh(z / limit), if the limit is positive.
struct SoftCap {
  explicit SoftCap(float soft_cap) : limit(soft_cap), inverse(soft_cap > 0 ? 1 / soft_cap : 0) {}

  // Caps the logits in place, and returns the derivative at each.
  template <int N>
  __device__ Pack<N> apply(Pack<N>& logits) const {
    Pack<N> slopes;
#pragma unroll
    for (int i = 0; i < N; ++i) slopes[i] = 1;
    if (limit <= 0) return slopes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float x = logits[i] * inverse;
      if (fabsf(x) > 2) {
        // Here tanh x has lost the digits of its gap to 1, which decide the slope, and the softmax of such logits.
        const float small = expf(-2 * fabsf(x));
        const float gap = __fdividef(2 * small, 1 + small);
        logits[i] = copysignf(limit - limit * gap, x);
        slopes[i] = gap * (2 - gap);
      } else {
        const float ratio = tanhf(x);
        logits[i] = limit * ratio;
        slopes[i] = 1 - ratio * ratio;
      }
    }
    return slopes;
  }

  float limit;
  float inverse;
};

// The largest capped value so far, and the sum of exp(value - largest).
struct RunningSoftmax {
  SoftCap cap;
  float largest = -INFINITY;
  float sum = 0;

  // Subtracting -infinity from itself would give NaN.
  __device__ float base() const { return largest == -INFINITY ? 0 : largest; }

  __device__ void raise_to(float value) {
    const float before = largest;
    largest = fmaxf(largest, value);
    sum *= expf(before - base());
  }

  template <int N>
  __device__ void add(Pack<N> values) {
    cap.apply(values);
    float top = values[0];
#pragma unroll
    for (int i = 1; i < N; ++i) top = fmaxf(top, values[i]);
    raise_to(top);
    float terms = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) terms += expf(values[i] - base());
    sum += terms;
  }
};

// One block a row.
__global__ void __launch_bounds__(kMaxRowThreads)
    statistics_kernel(Matrix<float> out, Matrix<float> logits, Matrix<int32_t> labels, int64_t cols, SoftCap cap) {
  const int64_t row = blockIdx.x;
  RunningSoftmax softmax{cap};
  if (cols > 0) read_floats(logits.at(row), cols, threadIdx.x, blockDim.x, softmax);
  softmax.raise_to(block_max(softmax.largest));
  const float sum = block_sum(softmax.sum);
  if (threadIdx.x != 0) return;
  const int32_t label = labels.data[row];
  Pack<1> of_label = label < 0 ? Pack<1>{} : load<1>(logits.at(row, label));
  cap.apply(of_label);
  float* result = out.at(row);
  result[0] = softmax.largest;
  result[1] = sum;
  result[2] = of_label[0];
}

template <class T>
struct GradientBody {
  static constexpr int kWidth = kVectorWidth<T, float>;
  Matrix<T> out;
  Matrix<float> logits;
  Matrix<int32_t> labels;
  Matrix<float> log_sum_exp;
  Matrix<float> weights;
  SoftCap cap;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> values = load<N>(logits.at(row, col));
    const int64_t label = labels.data[row] - col;
    const float normaliser = log_sum_exp.data[row];
    const float weight = weights.data[row];
    const Pack<N> slopes = cap.apply(values);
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
         context.stream, op.out, op.logits, op.labels, op.logits.cols, SoftCap(op.soft_cap));
}

void run(const op::LogitGradient& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    const GradientBody<T> body{op.out, op.logits, op.labels, op.log_sum_exp, op.weights, SoftCap(op.soft_cap)};
    launch_elementwise(body, {op.out, op.logits}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
