#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rotary.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void rotate(const op::Rotary& op, Range rows) {
  const Range first{0, op.table.cols / 2};
  const Range second = first.shifted(first.end);
  const Vector sign = splat(op.inverse ? -1 : 1);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int32_t position = op.positions.row<int32_t>()[row];
    for (int64_t i = 0; i < first.end; i += kLanes) {
      const Vector cos = load(row_of(op.table, position, first), i);
      const Vector sin = load(row_of(op.table, position, second), i) * sign;
      for (int64_t head = 0; head < op.heads.cols; head += op.head_size) {
        const Row low = row_of(op.heads, row, first.shifted(head));
        const Row high = row_of(op.heads, row, second.shifted(head));
        const Vector a = load(low, i);
        const Vector b = load(high, i);
        store(low, i, hn::NegMulAdd(b, sin, a * cos));
        store(high, i, hn::MulAdd(a, sin, b * cos));
      }
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(rotate);

void run(Workers& workers, const op::Rotary& op) {
  workers.for_blocks(Blocks::of_rows(op.heads),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(rotate)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
