#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "cpu/logistic-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

// Abramowitz and Stegun's formula 7.1.26 for erfc, which is good to 1.5e-7.
HWY_INLINE Distribution normal(Vector x) {
  const Vector bell = exp(splat(-0.5F) * x * x);
  const Vector t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3275911F * 0.70710678F), splat(1));
  Vector series = hn::MulAdd(t, splat(1.061405429F), splat(-1.453152027F));
  series = hn::MulAdd(series, t, splat(1.421413741F));
  series = hn::MulAdd(series, t, splat(-0.284496736F));
  series = hn::MulAdd(series, t, splat(0.254829592F));
  const Vector tail = splat(0.5F) * series * t * bell;
  return {hn::IfThenElse(x < splat(0), tail, splat(1) - tail), bell * splat(0.39894228F)};
}

HWY_INLINE Distribution distribution(op::Activation activation, Vector x) {
  if (activation == op::Activation::kSilu) return logistic(x);
  if (activation == op::Activation::kGelu) return normal(x);
  // (1 + tanh u) / 2 is the logistic function of 2 u.
  constexpr float kLinear = 2 * 0.79788456F;
  constexpr float kCubic = kLinear * 0.044715F;
  const Distribution inner = logistic(x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)));
  return {inner.below, inner.density * hn::MulAdd(x * x, splat(3 * kCubic), splat(kLinear))};
}

// Both inputs of the clamped SwiGLU after the clamp, which keeps a NaN.
struct Clamped {
  Vector gate;
  Vector up;
};

HWY_INLINE Clamped clamped(Vector gate, Vector up, Vector limit) {
  return {hn::IfThenElse(gate > limit, limit, gate),
          hn::IfThenElse(hn::Abs(up) > limit, hn::CopySignToAbs(limit, up), up)};
}

void clamped_swiglu_forward(const op::ActivationForward& op, Range rows) {
  const Vector alpha = splat(op.clamp.alpha);
  const Vector limit = splat(op.clamp.limit);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(op.out, row);
    const Row gate = row_of(op.gate, row);
    const Row up = row_of(op.up, row);
    for (int64_t i = 0; i < out.size; i += kLanes) {
      const Clamped in = clamped(load(gate, i), load(up, i), limit);
      store(out, i, in.gate * logistic(alpha * in.gate).below * (in.up + splat(1)));
    }
  }
}

void clamped_swiglu_backward(const op::ActivationBackward& op, Range rows) {
  const Vector alpha = splat(op.clamp.alpha);
  const Vector limit = splat(op.clamp.limit);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row gate_gradient = row_of(op.gate_gradient, row);
    const Row up_gradient = row_of(op.up_gradient, row);
    const Row out_gradient = row_of(op.out_gradient, row);
    const Row gate = row_of(op.gate, row);
    const Row up = row_of(op.up, row);
    for (int64_t i = 0; i < gate.size; i += kLanes) {
      const Vector x = load(gate, i);
      const Vector y = load(up, i);
      const Vector gradient = load(out_gradient, i);
      const Clamped in = clamped(x, y, limit);
      const Vector z = alpha * in.gate;
      const Distribution at_z = logistic(z);
      const Vector slope = hn::MulAdd(z, at_z.density, at_z.below);
      store(gate_gradient, i, hn::IfThenZeroElse(x > limit, gradient * (in.up + splat(1)) * slope));
      store(up_gradient, i, hn::IfThenZeroElse(hn::Abs(y) > limit, gradient * in.gate * at_z.below));
    }
  }
}

struct Activated {
  Vector value;
  Vector slope;
};

HWY_INLINE Activated activate(op::Activation activation, Vector x) {
  if (activation == op::Activation::kSigmoid) {
    const Distribution sigmoid = logistic(x);
    return {sigmoid.below, sigmoid.density};
  }
  const Distribution at_x = distribution(activation, x);
  return {x * at_x.below, hn::MulAdd(x, at_x.density, at_x.below)};
}

void activation_forward(const op::ActivationForward& op, Range rows) {
  if (op.activation == op::Activation::kClampedSwiglu) return clamped_swiglu_forward(op, rows);
  const op::Activation activation = op.activation;
  const bool gated = !op.up.empty();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(op.out, row);
    const Row gate = row_of(op.gate, row);
    const Row up = gated ? row_of(op.up, row) : Row{};
    for (int64_t i = 0; i < out.size; i += kLanes) {
      const Vector value = activate(activation, load(gate, i)).value;
      store(out, i, gated ? value * load(up, i) : value);
    }
  }
}

void activation_backward(const op::ActivationBackward& op, Range rows) {
  if (op.activation == op::Activation::kClampedSwiglu) return clamped_swiglu_backward(op, rows);
  const op::Activation activation = op.activation;
  const bool gated = !op.up.empty();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row gate_gradient = row_of(op.gate_gradient, row);
    const Row up_gradient = gated ? row_of(op.up_gradient, row) : Row{};
    const Row out_gradient = row_of(op.out_gradient, row);
    const Row gate = row_of(op.gate, row);
    const Row up = gated ? row_of(op.up, row) : Row{};
    for (int64_t i = 0; i < gate.size; i += kLanes) {
      const Vector x = load(gate, i);
      const Vector gradient = load(out_gradient, i);
      const Vector factor = gated ? gradient * load(up, i) : gradient;
      const Activated at_x = activate(activation, x);
      store(gate_gradient, i, factor * at_x.slope);
      if (gated) store(up_gradient, i, gradient * at_x.value);
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(activation_forward);
HWY_EXPORT(activation_backward);

void run(Workers& workers, const op::ActivationForward& op) {
  workers.for_blocks(Blocks::of_rows(op.gate),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(activation_forward)(op, block.rows); });
}

void run(Workers& workers, const op::ActivationBackward& op) {
  workers.for_blocks(Blocks::of_rows(op.gate),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(activation_backward)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
