#include "cpu/column_sums.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/head_norm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void head_norm_forward(const op::HeadNormForward& op, Range rows) {
  const int64_t n = op.weight.cols;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t first = 0; first < op.in.cols; first += n) {
      const Range group{first, first + n};
      normalise(op, row_of(op.out, row, group), row_of(op.in, row, group));
    }
  }
}

void head_norm_backward(const op::HeadNormBackward& op, Range rows, Row weight_sums) {
  const int64_t n = op.weight.cols;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t first = 0; first < op.in.cols; first += n) {
      const Range group{first, first + n};
      const Row in_gradient = row_of(op.in_gradient, row, group);
      const Centred y(row_of(op.in, row, group), op.kind);
      const NormGradient gradient(op, y, y.rstd(op.epsilon), row_of(op.out_gradient, row, group), weight_sums);
      for (int64_t i = 0; i < n; i += kLanes) store(in_gradient, i, gradient.at(i));
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(head_norm_forward);
HWY_EXPORT(head_norm_backward);

void run(Workers& workers, const op::HeadNormForward& op) {
  workers.for_blocks(Blocks::of_rows(op.out),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(head_norm_forward)(op, block.rows); });
}

void run(Workers& workers, const op::HeadNormBackward& op) {
  add_column_sums(workers, op.weight_gradient, op.in,
                  [&](Range rows, Row sums) { HWY_DYNAMIC_DISPATCH(head_norm_backward)(op, rows, sums); });
}

}  // namespace preftune::cpu
#endif
