#include "cpu/adamw.h"

#include <cmath>

#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

// The moments of a weight that gets no gradient decay into subnormal numbers, which are slow on many CPUs. So a tiny
// gradient or first moment counts as zero, and a tiny second moment stops decaying. None can make an update larger.
constexpr float kTinyGradient = 0x1p-55F;
constexpr float kTinyMoment = 0x1p-110F;

HWY_INLINE Vector zero_below(Vector x, float size) { return hn::IfThenZeroElse(hn::Abs(x) < splat(size), x); }

void adamw(const op::AdamW& op, Range cols) {
  const Row master = row_of(op.master.row<float>() + cols.begin, cols.size());
  const Row first = row_of(op.first_moment.row<float>() + cols.begin, cols.size());
  const Row second = row_of(op.second_moment.row<float>() + cols.begin, cols.size());
  const Row gradient = row_of(op.gradient.row<float>() + cols.begin, cols.size());
  const Row rounded = op.rounded.empty() ? Row{} : row_of(op.rounded, 0, cols);
  const Vector gradient_scale = splat(op.gradient_scale);
  const Vector beta1 = splat(op.beta1);
  const Vector beta2 = splat(op.beta2);
  const Vector rest1 = splat(1 - op.beta1);
  const Vector rest2 = splat(1 - op.beta2);
  const Vector decay = splat(1 - double{op.rate} * op.weight_decay);
  const Vector step = splat(op.rate / op.correction1);
  const Vector unbias = splat(1 / std::sqrt(op.correction2));
  const Vector epsilon = splat(op.epsilon);

  for (int64_t i = 0; i < master.size; i += kLanes) {
    const Vector g = zero_below(gradient_scale * load(gradient, i), kTinyGradient);
    const Vector m = zero_below(hn::MulAdd(beta1, load(first, i), rest1 * g), kTinyMoment);
    const Vector old = load(second, i);
    const Vector v = hn::MulAdd(hn::IfThenElse(old < splat(kTinyMoment), splat(1), beta2), old, rest2 * g * g);
    const Vector w = hn::NegMulAdd(step, m / hn::MulAdd(hn::Sqrt(v), unbias, epsilon), load(master, i) * decay);
    store(gradient, i, splat(0));
    store(first, i, m);
    store(second, i, v);
    store(master, i, w);
    if (rounded.size > 0) store(rounded, i, w);
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(adamw);

void run_adamw(const op::AdamW& op, Range cols) { HWY_DYNAMIC_DISPATCH(adamw)(op, cols); }

void run(Workers& workers, const op::AdamW& op) {
  if (op.master.empty()) return;
  workers.for_blocks(Blocks::of_elements(op.master), [&](const Block& block) { run_adamw(op, block.cols); });
}

}  // namespace preftune::cpu
#endif
