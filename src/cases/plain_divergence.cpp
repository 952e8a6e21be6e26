#include <cmath>

#include "backend/divergence_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

struct Probability {
  double value;
  double slope;  // Of the logit as it counts, with respect to the raw one.
};

Probability probability_in(const op::Distribution& of, int64_t row, int64_t col) {
  const double raw = get(of.logits, row, col);
  const double t = of.soft_cap > 0 ? std::tanh(raw / of.soft_cap) : 0;
  const double logit = of.scale * (of.soft_cap > 0 ? of.soft_cap * t : raw);
  return {std::exp(logit - get(of.log_sum_exp, 0, row)), of.scale * (1 - t * t)};
}

}  // namespace

void PlainBackend::run(const op::DivergenceStatistics& op) {
  for (int64_t row = 0; row < op.out.rows; ++row) {
    double student_kl = 0;
    double teacher_kl = 0;
    for (int64_t col = 0; col < op.student.logits.cols; ++col) {
      const double p = probability_in(op.student, row, col).value;
      const double q = probability_in(op.teacher, row, col).value;
      const double m = (1.0 - op.beta) * p + op.beta * q;
      student_kl += p * std::log(p / m);
      teacher_kl += q * std::log(q / m);
    }
    set(op.out, row, op::DivergenceStatistics::kStudentKl, student_kl);
    set(op.out, row, op::DivergenceStatistics::kTeacherKl, teacher_kl);
  }
}

void PlainBackend::run(const op::DivergenceGradient& op) {
  for (int64_t row = 0; row < op.out.rows; ++row) {
    for (int64_t col = 0; col < op.out.cols; ++col) {
      const auto [p, slope] = probability_in(op.student, row, col);
      const double q = probability_in(op.teacher, row, col).value;
      const double m = (1.0 - op.beta) * p + op.beta * q;
      const double gradient = op.beta == 0 ? p - q : p * (std::log(p / m) - get(op.student_kl, 0, row));
      set(op.out, row, col, get(op.weights, 0, row) * slope * gradient);
    }
  }
}

}  // namespace preftune::cases
