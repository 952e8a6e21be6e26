#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/dropout.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

// op::mix_bits in each lane.
HWY_INLINE Words mix_bits(Words x) {
  x = (x ^ hn::ShiftRight<16>(x)) * hn::Set(kWords, 0x85EBCA6BU);
  x = (x ^ hn::ShiftRight<13>(x)) * hn::Set(kWords, 0xC2B2AE35U);
  return x ^ hn::ShiftRight<16>(x);
}

// The mask is that of op::dropout_keeps.
void dropout(const op::Dropout& op, Range rows) {
  const bool accumulate = op.accumulate;
  const Vector factor = splat(1 / (1 - op.rate));
  const Words threshold = hn::Set(kWords, static_cast<uint32_t>(op.rate * 0x1p24F));
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(op.out, row);
    const Row in = row_of(op.in, row);
    const Words row_bits = hn::Set(kWords, op::mix_bits(op.row_keys.row<uint32_t>()[row] ^ op.seed));
    Words columns = hn::Iota(kWords, 0) + hn::Set(kWords, op.first_column + op.seed);
    for (int64_t i = 0; i < out.size; i += kLanes) {
      const auto dropped = hn::ShiftRight<8>(mix_bits(row_bits ^ mix_bits(columns))) < threshold;
      const Vector kept = hn::IfThenZeroElse(hn::RebindMask(kFloats, dropped), factor * load(in, i));
      store(out, i, accumulate ? load(out, i) + kept : kept);
      columns = columns + hn::Set(kWords, kLanes);
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(dropout);

void run(Workers& workers, const op::Dropout& op) {
  workers.for_blocks(Blocks::of_rows(op.out),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(dropout)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
