#include <algorithm>
#include <cmath>

#include "backend/divergence_operations.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/divergence.cpp"
#include <hwy/foreach_target.h>

#include "cpu/counted_logit-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

// log(1 + x) for x from 0 to 1, as 2 atanh(s). As s is at most a third, eight terms are enough.
HWY_INLINE Vector log_one_plus(Vector x) {
  const Vector s = x / (splat(2) + x);
  Vector series = splat(0);
  for (int power = 15; power > 0; power -= 2) series = hn::MulAdd(series, s * s, splat(2 / static_cast<float>(power)));
  return s * series;
}

struct Mixture {
  float beta;
  float log_student_share = std::log1p(-beta);
  float log_teacher_share = std::log(beta);
};

// log(p / m), given log(q / p).
HWY_INLINE Vector log_ratio(const Mixture& mixture, Vector gap) {
  if (mixture.beta == 0) return splat(0);
  if (mixture.beta == 1) return hn::Neg(gap);
  const Vector student = splat(mixture.log_student_share);
  const Vector teacher = splat(mixture.log_teacher_share) + gap;
  return hn::Neg(hn::Max(student, teacher) + log_one_plus(exp(hn::Neg(hn::Abs(student - teacher)))));
}

// Lanes beyond the end of the row get a probability of zero.
HWY_INLINE Counted load_logprobs(const op::Distribution& of, int64_t row, int64_t at) {
  const Row logits = row_of(of.logits.row<float>(row), of.logits.cols);
  const Counted logit = count(of.soft_cap, of.scale, load(logits, at));
  const Vector logprob = logit.value - splat(of.log_sum_exp.row<float>()[row]);
  if (HWY_LIKELY(at + kLanes <= logits.size)) return {logprob, logit.slope};
  return {hn::IfThenElse(hn::FirstN(kFloats, logits.size - at), logprob, splat(2 * kExpFloor)), logit.slope};
}

// The sums of short pieces are added in double precision, so the error does not grow with the vocabulary.
void divergence_statistics(const op::DivergenceStatistics& op, Range rows) {
  constexpr int64_t kPiece = 64 * kLanes;
  const Mixture mixture{op.beta};
  const int64_t cols = op.student.logits.cols;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    double student_kl = 0;
    double teacher_kl = 0;
    for (int64_t begin = 0; begin < cols; begin += kPiece) {
      Vector of_student = splat(0);
      Vector of_teacher = splat(0);
      for (int64_t i = begin; i < std::min(cols, begin + kPiece); i += kLanes) {
        const Vector student = load_logprobs(op.student, row, i).value;
        const Vector teacher = load_logprobs(op.teacher, row, i).value;
        const Vector gap = teacher - student;
        const Vector ratio = log_ratio(mixture, gap);
        of_student = hn::MulAdd(exp(student), ratio, of_student);
        of_teacher = hn::MulAdd(exp(teacher), ratio + gap, of_teacher);
      }
      student_kl += sum_of(of_student);
      teacher_kl += sum_of(of_teacher);
    }
    op.out.row<float>(row)[op::DivergenceStatistics::kStudentKl] = static_cast<float>(student_kl);
    op.out.row<float>(row)[op::DivergenceStatistics::kTeacherKl] = static_cast<float>(teacher_kl);
  }
}

void divergence_gradient(const op::DivergenceGradient& op, Range rows) {
  const Mixture mixture{op.beta};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(op.out, row);
    const Vector weight = splat(op.weights.row<float>()[row]);
    const Vector student_kl = splat(op.student_kl.row<float>()[row]);
    for (int64_t i = 0; i < out.size; i += kLanes) {
      const Counted student = load_logprobs(op.student, row, i);
      const Vector teacher = load_logprobs(op.teacher, row, i).value;
      const Vector p = exp(student.value);
      const Vector gradient =
          op.beta == 0 ? p - exp(teacher) : p * (log_ratio(mixture, teacher - student.value) - student_kl);
      store(out, i, weight * student.slope * gradient);
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(divergence_statistics);
HWY_EXPORT(divergence_gradient);

void run(Workers& workers, const op::DivergenceStatistics& op) {
  workers.for_blocks(Blocks::of_rows(op.student.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(divergence_statistics)(op, block.rows); });
}

void run(Workers& workers, const op::DivergenceGradient& op) {
  workers.for_blocks(Blocks::of_rows(op.student.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(divergence_gradient)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
