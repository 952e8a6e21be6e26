// The fused operations of LoRA.
#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

Shape inner_of(DType dtype, const LoraShape& shape) {
  return {dtype, shape.tokens, std::ssize(shape.outputs) * shape.rank};
}

op::LoraInput input_side(Operands& operands, DType dtype, const LoraShape& shape) {
  return {operands.input("a", {dtype, inner_of(dtype, shape).cols, shape.inputs}),
          shape.rank,
          0.7F,
          shape.rate > 0 ? operands.random_bits("row_keys", 1, shape.tokens) : Tensor{},
          {0xFFFFFFE3, 1, 77, 0x9E3779B9},
          24,
          shape.rate};
}

}  // namespace

Prepare copy_blocks(DType dtype, int64_t count, int64_t rows, int64_t cols) {
  return [=](Operands& operands) {
    const Tensor to = operands.updated("to", {dtype, rows, count * cols});
    const Tensor from = operands.input("from", {dtype, rows + count, cols});
    std::vector<op::CopyBlocks::Block> blocks;
    for (int64_t i = 0; i < count; ++i) {
      const Range some{0, rows - i % 3 * rows / 3};
      blocks.push_back({to.slice_rows(some).slice_cols(Range{i, i + 1}.scaled(cols)), from.slice_rows(some.shifted(i)),
                        i % 2 == 0 ? 1 : -0.3F});
    }
    return op::CopyBlocks{operands.keep(blocks)};
  };
}

Prepare lora_project(DType dtype, const LoraShape& shape, bool with_copy) {
  return [=](Operands& operands) {
    operands.note_product(dtype, shape.inputs);
    return op::LoraProject{operands.output("inner", inner_of(dtype, shape)),
                           with_copy ? operands.output("copy", inner_of(dtype, shape)) : Tensor{},
                           operands.input("in", {dtype, shape.tokens, shape.inputs}),
                           input_side(operands, dtype, shape)};
  };
}

Prepare lora_input_gradient(DType dtype, const LoraShape& shape) {
  return [=](Operands& operands) {
    operands.note_product(dtype, shape.rank);
    return op::LoraInputGradient{operands.updated("in_gradient", {dtype, shape.tokens, shape.inputs}),
                                 operands.input("inner_gradient", inner_of(dtype, shape)),
                                 input_side(operands, dtype, shape)};
  };
}

Prepare lora_gradients(DType dtype, const LoraShape& shape) {
  return [=](Operands& operands) {
    operands.note_product(dtype, shape.tokens);
    const Shape inner = inner_of(dtype, shape);
    op::LoraGradients op{.a_gradient = operands.updated("a_gradient", {kFp32, inner.cols, shape.inputs}),
                         .inner_gradient = operands.input("inner_gradient", inner),
                         .inner = operands.input("inner", inner),
                         .in = operands.input("in", {dtype, shape.tokens, shape.inputs}),
                         .lora = input_side(operands, dtype, shape)};
    for (size_t i = 0; i < shape.outputs.size(); ++i) {
      const int64_t outputs = shape.outputs[i];
      op.b_gradients[i] = operands.updated(fmt::format("b_gradient{}", i).c_str(), {kFp32, outputs, shape.rank});
      op.out_gradients[i] = operands.input(fmt::format("out_gradient{}", i).c_str(), {dtype, shape.tokens, outputs});
    }
    return op;
  };
}

void add_lora_cases(const Table& table) {
  if (table.dtype == kFp32) return;
  using enum Layout;
  const size_t first = table.cases.size();
  const auto add = [&](const char* label, Layout layout, LoraShape shape) {
    for (const float rate : {0.0F, 0.3F}) {
      shape.rate = rate;
      const std::string name = fmt::format("{}{}", label, rate > 0 ? "_dropout" : "");
      table.add("lora_project", name, layout, lora_project(table.dtype, shape, rate == 0));
      table.add("lora_input_gradient", name, layout, lora_input_gradient(table.dtype, shape));
      table.add("lora_gradients", name, layout, lora_gradients(table.dtype, shape));
    }
  };
  add("no_tokens", kDense, {0, 16, {8}, 8});
  add("one_token", kDense, {1, 8, {8}, 8});
  add("three_modules", kPadded, {37, 104, {72, 24, 24}, 16});
  add("long_rows", kDense, {5, 2088, {8}, 8});
  add("rank_24", kPadded, {147, 40, {8, 40, 8, 16}, 24});
  add("rank_64", kDense, {18, 32, {40}, 64});
  add("many_tokens", kPadded, {1027, 40, {8, 8}, 8});  // Enough for the GPU's larger tiles.
  add("many_tokens_and_ranks", kDense, {1025, 24, {8, 8}, 32});
  table.add("copy_blocks", "none", kDense, copy_blocks(table.dtype, 0, 4, 8));
  table.add("copy_blocks", "3x150x24", kPadded, copy_blocks(table.dtype, 3, 150, 24));
  table.add("copy_blocks", "27x5x8", kDense, copy_blocks(table.dtype, 27, 5, 8));
  for (Case& c : std::span(table.cases).subspan(first)) c.gpu_only = true;
}

}  // namespace preftune::cases
