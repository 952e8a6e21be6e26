// The divergence of a student from its teacher.
#include <cmath>

#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

// The log-sum-exp is near that of so many normal logits, so that the probabilities have their usual size.
op::Distribution distribution(Operands& operands, const std::string& name, Shape shape, Logits logits, float deviation,
                              bool is_overwritten = false) {
  const Operands::Values values = [=](float draw) { return (logits.mean + deviation * draw) / logits.scale; };
  const float log_sum_exp = logits.mean + std::log1p(static_cast<float>(shape.cols)) + deviation;
  return {is_overwritten ? operands.updated(name.c_str(), shape, Accuracy::kFp32, values)
                         : operands.input(name.c_str(), shape, values),
          operands.input((name + "_log_sum_exp").c_str(), {kFp32, 1, shape.rows},
                         [=](float draw) { return log_sum_exp + 0.3F * draw; }),
          logits.soft_cap, logits.scale};
}

}  // namespace

Prepare divergence_statistics(int64_t tokens, int64_t share, Distillation models) {
  return [=](Operands& operands) {
    const Shape logits{kFp32, tokens, share};
    return op::DivergenceStatistics{operands.output("out", {kFp32, tokens, op::DivergenceStatistics::kColumns}),
                                    distribution(operands, "student", logits, models.student, models.deviation),
                                    distribution(operands, "teacher", logits, models.teacher, models.deviation),
                                    models.beta};
  };
}

Prepare divergence_gradient(Shape out, bool in_place, Distillation models) {
  return [=](Operands& operands) {
    const Shape logits{kFp32, out.rows, out.cols};
    const op::Distribution student =
        distribution(operands, "student", logits, models.student, models.deviation, in_place);
    return op::DivergenceGradient{in_place ? student.logits : operands.output("out", out),
                                  student,
                                  distribution(operands, "teacher", logits, models.teacher, models.deviation),
                                  operands.input("student_kl", {kFp32, 1, out.rows}),
                                  operands.input("weights", {kFp32, 1, out.rows}),
                                  models.beta};
  };
}

void add_divergence_cases(const Table& table) {
  using enum Layout;
  const auto add = [&](int64_t tokens, int64_t share, Layout layout, const char* variant, Distillation models) {
    const Shape out{table.dtype, tokens, share};
    const std::string label = fmt::format("{}x{}_beta{}{}", tokens, share, models.beta, variant);
    table.add("divergence_gradient", label, layout, divergence_gradient(out, false, models));
    if (table.dtype != kFp32) return;
    table.add("divergence_gradient", label + "_in_place", layout, divergence_gradient(out, true, models));
    table.add("divergence_statistics", label, layout, divergence_statistics(tokens, share, models));
  };
  add(0, 8, kDense, "", {.beta = 0.5F});
  add(3, 0, kPadded, "", {.beta = 0.5F});
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    add(9, 1, kDense, "", {.beta = beta});
    add(7, 37, kMisaligned, "", {.beta = beta});
    add(3, 4099, kPadded, "", {.beta = beta});  // Several of the CPU's pieces, and of a GPU thread's packs.
    add(5, 301, kPadded, "_soft_caps", {beta, {0, 4, 0.7F}, {0, 30, 0.7F}});
    add(5, 200, kDense, "_far_apart", {.beta = beta, .student = {.mean = 3}, .teacher = {.mean = -5}, .deviation = 3});
  }
}

}  // namespace preftune::cases
