// Attention sinks.
#include <cmath>

#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {

Prepare merge_sinks(Shape out, int64_t heads, float deviation) {
  return [=](Operands& operands) {
    return op::MergeSinks{operands.updated("out", out),
                          operands.updated("log_sum_exp", {kFp32, heads, out.rows}, Accuracy::kFp32,
                                           [=](float draw) { return deviation * draw; }),
                          operands.input("sinks", {kFp32, 1, heads})};
  };
}

// A merged log-sum-exp is above its sink.
Prepare sink_gradient(Shape out, int64_t heads) {
  return [=](Operands& operands) {
    return op::SinkGradient{
        operands.updated("gradient", {kFp32, 1, heads}),
        operands.input("out_gradient", out),
        {operands.input("out", out),
         operands.input("log_sum_exp", {kFp32, heads, out.rows}, [](float draw) { return 1 + std::abs(draw); }),
         operands.input("sinks", {kFp32, 1, heads}, [](float draw) { return std::sin(draw); })}};
  };
}

void add_sink_cases(const Table& table) {
  using enum Layout;
  const auto add = [&](int64_t tokens, int64_t heads, int64_t head_size, Layout layout) {
    const Shape out{table.dtype, tokens, heads * head_size};
    const std::string label = fmt::format("{}x{}x{}", tokens, heads, head_size);
    table.add("merge_sinks", label, layout, merge_sinks(out, heads));
    table.add("sink_gradient", label, layout, sink_gradient(out, heads));
  };
  add(0, 2, 64, kDense);
  add(3, 0, 64, kPadded);
  add(1, 1, 2, kDense);
  add(37, 5, 64, kDense);
  add(9, 7, 6, kPadded);
  add(11, 3, 24, kMisaligned);
  add(261, 4, 40, kPadded);  // Several of the GPU's chunks.
  table.add("merge_sinks", "far_from_the_sinks", kDense, merge_sinks({table.dtype, 13, 48}, 3, 60));
}

}  // namespace preftune::cases
