// The residual sum and its norm, fused. A row is one group.
#include "cuda/kernels.h"
#include "cuda/norm.cuh"

namespace preftune::cuda {
namespace {

template <class T>
struct ForwardOperands {
  static constexpr int kWidth = kVectorWidth<float>;
  static constexpr bool kKeepsScale = true;
  Matrix<T> out;
  Matrix<float> rstd;
  Matrix<float> in;  // The sum.
  Matrix<float> residual;
  Matrix<T> branch;
  Matrix<float> bias;

  template <int N>
  __device__ Pack<N> first_reading(int64_t row, int64_t col) const {
    Pack<N> sum = load<N>(residual.at(row, col));
    const Pack<N> added = branch.data != nullptr ? load<N>(branch.at(row, col)) : Pack<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += added[i];
    return sum;
  }

  template <int N>
  __device__ void keep(int64_t row, int64_t col, const Pack<N>& sum) const {
    if (branch.data != nullptr || in.data != residual.data) store(in.at(row, col), sum);
  }
};

template <class T>
struct BackwardOperands {
  static constexpr int kWidth = kVectorWidth<float>;
  static constexpr bool kKeepsScale = true;
  Matrix<float> residual_gradient;
  Matrix<T> branch_gradient;
  Matrix<T> out_gradient;
  Matrix<float> in;
  Matrix<float> rstd;

  template <int N>
  __device__ void write(int64_t row, int64_t col, const Pack<N>& gradient) const {
    Pack<N> total = load<N>(residual_gradient.at(row, col));
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] += gradient[i];
    store(residual_gradient.at(row, col), total);
    if (branch_gradient.data != nullptr) store(branch_gradient.at(row, col), total);
  }
};

}  // namespace

void run(const op::NormForward& op, const Context& context) {
  if (op.out.empty()) return;
  expect_shape(op.out, {op.sum, op.residual, op.branch});
  expect_shape(op.out.slice_rows({0, 1}), {op.weight, op.bias});
  with_type(op.out.dtype, [&]<class T>() {
    launch_norm_forward(ForwardOperands<T>{op.out, op.rstd, op.sum, op.residual, op.branch, op.bias},
                        Norm(op.sum, op.weight, op.kind, op.epsilon),
                        {op.out, op.sum, op.residual, op.branch, op.weight, op.bias}, context);
  });
}

void run(const op::NormBackward& op, const Context& context) {
  if (op.sum.empty()) return;
  expect_shape(op.sum, {op.residual_gradient, op.branch_gradient, op.out_gradient});
  expect_shape(op.sum.slice_rows({0, 1}), {op.weight, op.weight_gradient});
  const Norm norm(op.sum, op.weight, op.kind, 0);  // Epsilon is part of the scale that was kept.
  with_type(op.out_gradient.dtype, [&]<class T>() {
    launch_norm_backward(
        BackwardOperands<T>{op.residual_gradient, op.branch_gradient, op.out_gradient, op.sum, op.rstd}, norm,
        op.weight_gradient, {op.residual_gradient, op.branch_gradient, op.out_gradient, op.sum, op.weight}, context);
  });
}

}  // namespace preftune::cuda
