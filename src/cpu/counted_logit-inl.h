// The soft cap and the temperature of a logit.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_COUNTED_LOGIT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_COUNTED_LOGIT_INL_H
#undef PREFTUNE_CPU_COUNTED_LOGIT_INL_H
#else
#define PREFTUNE_CPU_COUNTED_LOGIT_INL_H
#endif

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

// A logit as it counts, and its derivative with respect to the raw one.
struct Counted {
  Vector value;
  Vector slope;
};

HWY_INLINE Counted count(float cap, float scale, Vector logits) {
  if (cap <= 0) return {splat(scale) * logits, splat(scale)};
  const Vector t = tanh(logits * splat(1 / cap));
  return {splat(scale * cap) * t, splat(scale) * hn::NegMulAdd(t, t, splat(1))};
}

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
