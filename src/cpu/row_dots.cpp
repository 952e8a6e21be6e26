#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/row_dots.cpp"
#include <hwy/foreach_target.h>

#include "cpu/row_sum-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void row_dots(const op::RowDots& op, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row a = row_of(op.a, row);
    const Row b = row_of(op.b, row);
    RowSum sums;
    for (int64_t i = 0; i < a.size; i += kLanes) sums.add(load(a, i) * load(b, i));
    op.out.row<float>()[row] = sums.total();
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(row_dots);

void run(Workers& workers, const op::RowDots& op) {
  workers.for_blocks(Blocks::of_rows(op.a),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(row_dots)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
