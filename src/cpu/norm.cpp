#include "cpu/column_sums.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void norm_forward(const op::NormForward& op, Range rows) {
  const int64_t n = op.out.cols;
  const bool has_branch = !op.branch.empty();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row residual = row_of(op.residual.row<float>(row), n);
    const Row branch = has_branch ? row_of(op.branch, row) : Row{};
    const Row sum = row_of(op.sum.row<float>(row), n);
    for (int64_t i = 0; i < n; i += kLanes)
      store(sum, i, has_branch ? load(residual, i) + load(branch, i) : load(residual, i));
    op.rstd.row<float>()[row] = normalise(op, row_of(op.out, row), sum);
  }
}

void norm_backward(const op::NormBackward& op, Range rows, Row weight_sums) {
  const int64_t n = op.sum.cols;
  const bool has_branch = !op.branch_gradient.empty();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row residual_gradient = row_of(op.residual_gradient.row<float>(row), n);
    const Row branch_gradient = has_branch ? row_of(op.branch_gradient, row) : Row{};
    const Centred y(row_of(op.sum.row<float>(row), n), op.kind);
    const NormGradient gradient(op, y, op.rstd.row<float>()[row], row_of(op.out_gradient, row), weight_sums);
    for (int64_t i = 0; i < n; i += kLanes) {
      const Vector total = gradient.at(i) + load(residual_gradient, i);
      store(residual_gradient, i, total);
      if (has_branch) store(branch_gradient, i, total);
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
  add_column_sums(workers, op.weight_gradient, op.sum,
                  [&](Range rows, Row sums) { HWY_DYNAMIC_DISPATCH(norm_backward)(op, rows, sums); });
}

}  // namespace preftune::cpu
#endif
