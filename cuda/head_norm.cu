// Norms off the residual stream. The backward pass finds each group's scale again, from values that it reads anyway.
#include "cuda/kernels.h"
#include "cuda/norm.cuh"

namespace preftune::cuda {
namespace {

template <class T>
struct GroupForwardOperands {
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr bool kKeepsScale = false;
  Matrix<T> out;
  Matrix<T> in;
  Matrix<float> bias;

  template <int N>
  __device__ Pack<N> first_reading(int64_t row, int64_t col) const {
    return load<N>(in.at(row, col));
  }

  template <int N>
  __device__ void keep(int64_t /*row*/, int64_t /*col*/, const Pack<N>& /*values*/) const {}
};

template <class T>
struct GroupBackwardOperands {
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr bool kKeepsScale = false;
  Matrix<T> in_gradient;
  Matrix<T> out_gradient;
  Matrix<T> in;

  template <int N>
  __device__ void write(int64_t row, int64_t col, const Pack<N>& gradient) const {
    store(in_gradient.at(row, col), gradient);
  }
};

}  // namespace

void run(const op::HeadNormForward& op, const Context& context) {
  if (op.in.empty()) return;
  expect_shape(op.in, {op.out});
  expect_shape(op.weight, {op.bias});
  with_type(op.in.dtype, [&]<class T>() {
    launch_norm_forward(GroupForwardOperands<T>{op.out, op.in, op.bias}, Norm(op.in, op.weight, op.kind, op.epsilon),
                        {op.out, op.in, op.weight, op.bias}, context);
  });
}

void run(const op::HeadNormBackward& op, const Context& context) {
  if (op.in.empty()) return;
  expect_shape(op.in, {op.in_gradient, op.out_gradient});
  expect_shape(op.weight, {op.weight_gradient});
  with_type(op.in.dtype, [&]<class T>() {
    launch_norm_backward(GroupBackwardOperands<T>{op.in_gradient, op.out_gradient, op.in},
                         Norm(op.in, op.weight, op.kind, op.epsilon), op.weight_gradient,
                         {op.in_gradient, op.out_gradient, op.in, op.weight}, context);
  });
}

}  // namespace preftune::cuda
