// AdamW in one pass, which also rounds the new weights and clears the gradient.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

struct Coefficients {
  explicit Coefficients(const op::AdamW& op)
      : gradient_scale(op.gradient_scale),
        keep1(static_cast<float>(op.beta1)),
        take1(static_cast<float>(1 - op.beta1)),
        keep2(static_cast<float>(op.beta2)),
        take2(static_cast<float>(1 - op.beta2)),
        shrink(1 - op.rate * op.weight_decay),
        step(op.rate / op.correction1),
        inverse_correction2(1 / op.correction2),
        epsilon(op.epsilon) {}

  float gradient_scale;
  float keep1;
  float take1;
  float keep2;
  float take2;
  float shrink;
  float step;
  float inverse_correction2;
  float epsilon;
};

template <class T>
struct AdamWBody {
  static constexpr int kWidth = kVectorWidth<T, float>;
  Matrix<float> master;
  Matrix<float> first_moment;
  Matrix<float> second_moment;
  Matrix<float> gradient;
  Matrix<T> rounded;
  Coefficients c;

  // Every fused product is spelled out. Left to choose, the compiler could round the vector and the scalar form
  // differently, and copies of a weight that lie at different offsets on two ranks would drift apart.
  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> w = load<N>(master.at(row, col));
    Pack<N> m = load<N>(first_moment.at(row, col));
    Pack<N> v = load<N>(second_moment.at(row, col));
    const Pack<N> unscaled = load<N>(gradient.at(row, col));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float g = c.gradient_scale * unscaled[i];
      m[i] = fmaf(c.keep1, m[i], c.take1 * g);
      v[i] = fmaf(c.keep2, v[i], c.take2 * g * g);
      w[i] = fmaf(c.shrink, w[i], -c.step * m[i] / (sqrtf(v[i] * c.inverse_correction2) + c.epsilon));
    }
    store(master.at(row, col), w);
    store(first_moment.at(row, col), m);
    store(second_moment.at(row, col), v);
    store(gradient.at(row, col), Pack<N>{});
    if (rounded.data != nullptr) store(rounded.at(row, col), w);
  }
};

}  // namespace

void run(const op::AdamW& op, const Context& context) {
  with_type(op.rounded.dtype, [&]<class T>() {
    launch_elementwise(
        AdamWBody<T>{op.master, op.first_moment, op.second_moment, op.gradient, op.rounded, Coefficients(op)},
        {op.master, op.first_moment, op.second_moment, op.gradient, op.rounded}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
