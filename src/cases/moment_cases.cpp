// The gradients and the betas have few digits, so the new moments are rounded once at most, and alike on every back
// end. Their codes must then agree exactly.
#include <cmath>

#include "backend/moment_operations.h"
#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

enum class Start : uint8_t { kRandom, kZeroMoments, kAllZero };

// Three significant bits, of either sign, over some thirty octaves below 2^3, and now and then zero.
float coarse_gradient(float draw) {
  const auto digits = static_cast<int>(std::abs(draw) * 1000) % 8;
  return std::ldexp(std::copysign(static_cast<float>(digits), draw), -static_cast<int>(std::abs(draw) * 10));
}

// Two mantissa bits, from `least` to a hundred times that.
Operands::Values scales_from(float least) {
  return [=](float draw) {
    const auto digits = static_cast<int>(std::abs(draw) * 1000);
    return least * std::ldexp(1 + static_cast<float>(digits % 4) / 4, digits % 7);
  };
}

// Every `every`-th slot that is not a spare, or none for zero.
std::vector<int32_t> some_slots(const MomentBlocks& blocks, int every) {
  std::vector<int32_t> numbers;
  const int64_t slots = blocks.slots_in_row();
  for (int32_t number = 0; every > 0 && number < blocks.rows * slots; number += every) {
    if (!blocks.columns(number / slots, number % slots).empty()) numbers.push_back(number);
  }
  return numbers;
}

// Without its `split_scales`.
op::AdamW8 make_update(Operands& operands, DType rounded, const MomentBlocks& blocks, int split_every, Start start) {
  const Shape shape{kFp32, blocks.rows, blocks.cols};
  const Operands::Values zero = [](float) { return 0.0F; };
  const op::AdamW step{
      .master = operands.updated("master", shape),
      .gradient =
          operands.updated("gradient", shape, Accuracy::kExact, start == Start::kAllZero ? zero : coarse_gradient),
      .rounded = rounded == kFp32 ? Tensor{} : operands.updated("rounded", {rounded, blocks.rows, blocks.cols}),
      .gradient_scale = 0.75F,
      .rate = 0.1F,
      .beta1 = 0.875,
      .beta2 = 0.96875,
      .correction1 = 0.65F,
      .correction2 = 0.3F,
      .epsilon = 0.05F,  // Random codes pair large first moments with tiny second ones.
      .weight_decay = 0.2F};
  const op::QuantisedMoments moments{
      .blocks = blocks,
      .codes = operands.random_bits("codes", blocks.rows, ceil_div(blocks.cols, 2)),
      .scales = operands.updated("scales", {kFp32, blocks.rows, 2 * blocks.slots_in_row()}, Accuracy::kExact,
                                 start == Start::kRandom ? scales_from(0x1p-6F) : zero),
      .split_slots = operands.integers("split_slots", some_slots(blocks, split_every))};
  if (start != Start::kRandom) operands.backend().run(op::Zero{moments.codes});
  return {step, moments, 12345};
}

}  // namespace

Prepare adamw8(DType rounded, int64_t count) {
  return [=](Operands& operands) { return make_update(operands, rounded, {1, count, 0, count}, 0, Start::kRandom); };
}

void add_moment_cases(const Table& table) {
  const auto add = [&](const char* label, Layout layout, const MomentBlocks& blocks, int split_every,
                       Start start = Start::kRandom) {
    table.add("adamw8", label, layout, [=, dtype = table.dtype](Operands& operands) {
      op::AdamW8 op = make_update(operands, dtype, blocks, split_every, start);
      if (blocks.rows > 1 && blocks.cols == blocks.global_cols)
        op.row_seeds = operands.random_bits("row_seeds", 1, blocks.rows);
      op.moments.split_scales =
          operands.input("split_scales", {kFp32, op.moments.split_slots.size(), 2}, scales_from(4));
      return op;
    });
    if (table.dtype != kFp32) return;
    table.add("moment_scales", label, layout, [=](Operands& operands) {
      op::AdamW8 op = make_update(operands, kFp32, blocks, split_every, start);
      op.moments.split_scales =
          operands.output("split_scales", {kFp32, op.moments.split_slots.size(), 2}, Accuracy::kExact);
      return op::MomentScales{op.step, op.moments};
    });
  };
  add("no_rows", Layout::kDense, {0, 8, 0, 8}, 1);
  add("no_columns", Layout::kPadded, {3, 0, 5, 8}, 1);
  add("one", Layout::kDense, {1, 1, 255, 1}, 1);
  add("whole_blocks", Layout::kDense, {1, 2560, 512, 2560}, 0);
  add("a_tensor_in_each_row", Layout::kDense, {3, 512, 0, 512}, 0);
  add("run_with_split_ends", Layout::kDense, {1, 1000, 100, 1000}, 4);
  add("aligned_columns", Layout::kPadded, {7, 328, 328, 656}, 2);
  add("odd_columns", Layout::kPadded, {9, 301, 77, 611}, 3);
  add("misaligned", Layout::kMisaligned, {5, 256, 256, 512}, 2);
  add("narrow_beyond_32_bits", Layout::kDense, {150, 12, (int64_t{1} << 32) - 1000, 36}, 1);
  add("first_step", Layout::kDense, {2, 700, 0, 1400}, 3, Start::kZeroMoments);
  add("no_gradient_yet", Layout::kDense, {1, 300, 0, 300}, 0, Start::kAllZero);
}

}  // namespace preftune::cases
