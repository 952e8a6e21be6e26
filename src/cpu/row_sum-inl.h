// A sum along a row, in two levels, so that a long row loses few digits however few lanes a vector has.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_ROW_SUM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_ROW_SUM_INL_H
#undef PREFTUNE_CPU_ROW_SUM_INL_H
#else
#define PREFTUNE_CPU_ROW_SUM_INL_H
#endif

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

class RowSum {
 public:
  HWY_INLINE RowSum() : piece_(splat(0)), earlier_(splat(0)) {}

  HWY_INLINE void add(Vector terms) {
    piece_ = piece_ + terms;
    if (HWY_LIKELY(++count_ % kPiece != 0)) return;
    earlier_ = earlier_ + piece_;
    piece_ = splat(0);
  }

  HWY_INLINE float total() const { return sum_of(earlier_ + piece_); }

 private:
  static constexpr uint64_t kPiece = 64;

  Vector piece_;
  Vector earlier_;
  uint64_t count_ = 0;
};

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
