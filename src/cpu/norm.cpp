#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void norm_forward(const op::NormForward& op, Range rows) {
  const int64_t n = op.out.cols;
  const Row weight = row_of(op.weight, 0);
  const bool has_branch = !op.branch.empty();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row residual = row_of(op.residual, row);
    const Row branch = has_branch ? row_of(op.branch, row) : Row{};
    const Row sum = row_of(op.sum, row);
    const Row out = row_of(op.out, row);
    Vector squares = splat(0);
    for (int64_t i = 0; i < n; i += kLanes) {
      const Vector x = has_branch ? load(residual, i) + load(branch, i) : load(residual, i);
      store(sum, i, x);
      squares = hn::MulAdd(x, x, squares);
    }
    const float inverse = 1 / std::sqrt(sum_of(squares) / n + op.epsilon);
    op.inverse_scale.row<float>()[row] = inverse;
    for (int64_t i = 0; i < n; i += kLanes) store(out, i, load(sum, i) * splat(inverse) * load(weight, i));
  }
}

// With x the normed row and g = out_gradient * weight, the gradient is inverse_scale (g - x mean(g x)).
void norm_backward(const op::NormBackward& op, Range rows, Row weight_gradient) {
  const int64_t n = op.sum.cols;
  const Row weight = row_of(op.weight, 0);
  const bool has_branch = !op.branch_gradient.empty();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row sum = row_of(op.sum, row);
    const Row out_gradient = row_of(op.out_gradient, row);
    const Row residual_gradient = row_of(op.residual_gradient, row);
    const Row branch_gradient = has_branch ? row_of(op.branch_gradient, row) : Row{};
    const Vector inverse = splat(op.inverse_scale.row<float>()[row]);
    Vector products = splat(0);
    for (int64_t i = 0; i < n; i += kLanes) {
      const Vector product = load(out_gradient, i) * load(sum, i) * inverse;
      store(weight_gradient, i, load(weight_gradient, i) + product);
      products = hn::MulAdd(product, load(weight, i), products);
    }
    const Vector along = splat(sum_of(products) / n) * inverse;
    for (int64_t i = 0; i < n; i += kLanes) {
      const Vector across = hn::NegMulAdd(load(sum, i), along, load(out_gradient, i) * load(weight, i));
      const Vector gradient = hn::MulAdd(across, inverse, load(residual_gradient, i));
      store(residual_gradient, i, gradient);
      if (has_branch) store(branch_gradient, i, gradient);
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(norm_forward);
HWY_EXPORT(norm_backward);

void run(Workers& workers, const op::NormForward& op) {
  workers.for_blocks(Blocks::of_rows(op.out),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(norm_forward)(op, block.rows); });
}

void run(Workers& workers, const op::NormBackward& op) {
  const int64_t n = op.sum.cols;
  const Blocks blocks = Blocks::of_rows(op.sum, 32);
  const Tensor partial =
      Tensor::dense(workers.scratch.take<float>(blocks.count() * n), DType::kFp32, blocks.count(), n);
  workers.for_blocks(blocks, [&](const Block& block) {
    std::fill_n(partial.row<float>(block.index), n, 0.0F);
    HWY_DYNAMIC_DISPATCH(norm_backward)(op, block.rows, row_of(partial, block.index));
  });
  run(workers, op::SumRows{op.weight_gradient, partial});
}

}  // namespace preftune::cpu
#endif
