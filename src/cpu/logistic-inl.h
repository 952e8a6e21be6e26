// The logistic function and its slope.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_LOGISTIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_LOGISTIC_INL_H
#undef PREFTUNE_CPU_LOGISTIC_INL_H
#else
#define PREFTUNE_CPU_LOGISTIC_INL_H
#endif

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

// A distribution function F and its density f. An activation x F(x) has the slope F(x) + x f(x).
struct Distribution {
  Vector below;
  Vector density;
};

HWY_INLINE Distribution logistic(Vector x) {
  const Vector small = exp(hn::Neg(hn::Abs(x)));
  const Vector upper = splat(1) / (splat(1) + small);
  const Vector lower = small * upper;
  return {hn::IfThenElse(x < splat(0), lower, upper), lower * upper};
}

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
