// AdamW in one pass, which also rounds the new weights and clears the gradient.
#include "cuda/adamw.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct AdamWBody {
  static constexpr int kWidth = kVectorWidth<T, float>;
  Matrix<float> master;
  Matrix<float> first_moment;
  Matrix<float> second_moment;
  Matrix<float> gradient;
  Matrix<T> rounded;
  AdamWStep step;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> w = load<N>(master.at(row, col));
    Pack<N> m = load<N>(first_moment.at(row, col));
    Pack<N> v = load<N>(second_moment.at(row, col));
    const Pack<N> unscaled = load<N>(gradient.at(row, col));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      step.advance_moments(m[i], v[i], unscaled[i]);
      w[i] = step.new_weight(w[i], m[i], v[i]);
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
        AdamWBody<T>{op.master, op.first_moment, op.second_moment, op.gradient, op.rounded, AdamWStep(op)},
        {op.master, op.first_moment, op.second_moment, op.gradient, op.rounded}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
