#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/sampling_operations.h"
#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

// Most of a short row is suppressed, so a back end that ignores the list picks one of those.
op::Candidates candidates(Operands& operands, const LogitShape& shape, const Operands::Values& values) {
  const Tensor logits = operands.input("logits", {kFp32, shape.rows, shape.cols}, values);
  if (!shape.shaped) return {logits};
  constexpr int64_t kBarred = 5;
  std::vector<int32_t> suppressed(shape.rows * kBarred);
  for (size_t i = 0; i < suppressed.size(); ++i) suppressed[i] = static_cast<int32_t>(i * 523 % (shape.cols + 1)) - 1;
  return {logits, operands.integers("suppressed", suppressed).reshaped(shape.rows, kBarred), 5, 1.25F};
}

float spread(float draw) { return std::min(2 * draw, 7.0F); }
float coarse_spread(float draw) { return std::round(4 * spread(draw)) / 4; }

}  // namespace

// Rounded logits tie.
Prepare sample_greedily(LogitShape shape) {
  return [=](Operands& operands) {
    return op::SampleLogits{operands.output("out", {kFp32, shape.rows, op::SampleLogits::kColumns}),
                            candidates(operands, shape, [](float draw) { return std::round(draw); })};
  };
}

Prepare sample_logits(LogitShape shape, bool with_thresholds) {
  return [=](Operands& operands) {
    return op::SampleLogits{operands.output("out", {kFp32, shape.rows, op::SampleLogits::kColumns}),
                            candidates(operands, shape, spread), operands.random_bits("keys", shape.rows, 2),
                            with_thresholds ? operands.input("thresholds", {kFp32, 1, shape.rows}, spread) : Tensor{},
                            24};
  };
}

Prepare filter_thresholds(LogitShape shape, op::Filters filters) {
  return [=](Operands& operands) {
    return op::FilterThresholds{operands.output("out", {kFp32, 1, shape.rows}),
                                candidates(operands, shape, shape.coarse ? coarse_spread : spread), filters};
  };
}

Prepare penalize_repeats(LogitShape shape) {
  return [=](Operands& operands) {
    const Shape logits{kFp32, shape.rows, shape.cols};
    return op::PenalizeRepeats{
        operands.output("out", logits), operands.input("logits", logits, spread),
        operands.random_bits("seen", shape.rows, ceil_div(shape.cols, op::PenalizeRepeats::kBitsInWord)),
        shape.shaped ? 5.0F : 0, 1.3F};
  };
}

void add_sampling_cases(const Table& table) {
  if (table.dtype != kFp32) return;
  using enum Layout;
  for (const LogitShape& shape : {LogitShape{0, 8},
                                  {3, 0, kPadded, true},
                                  {1, 1},
                                  {19, 7, kDense, true},
                                  {9, 65, kPadded},
                                  {6, 1031, kMisaligned, true},
                                  {3, 8209, kPadded}}) {
    const std::string label = fmt::format("{}x{}", shape.rows, shape.cols);
    table.add("sample_logits", label + "_greedy", shape.layout, sample_greedily(shape));
    table.add("sample_logits", label, shape.layout, sample_logits(shape, false));
    table.add("sample_logits", label + "_thresholds", shape.layout, sample_logits(shape, true));
    table.add("filter_thresholds", label + "_top_k", shape.layout, filter_thresholds(shape, {.top_k = 5}));
    table.add("filter_thresholds", label + "_top_p", shape.layout, filter_thresholds(shape, {.top_p = 0.8F}));
    table.add("filter_thresholds", label + "_min_p", shape.layout, filter_thresholds(shape, {.depth = 2.1F}));
    table.add("filter_thresholds", label + "_all", shape.layout, filter_thresholds(shape, {50, 0.7F, 1.3F}));
    table.add("penalize_repeats", label, shape.layout, penalize_repeats(shape));
  }
  table.add("filter_thresholds", "ties", kDense,
            filter_thresholds({.rows = 5, .cols = 700, .coarse = true}, {40, 0.9F}));
}

}  // namespace preftune::cases
