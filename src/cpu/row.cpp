#include "cpu/row.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/row.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void scale_values(Row to, Row from, float scale) {
  for (int64_t i = 0; i < to.size; i += kLanes) store(to, i, splat(scale) * load(from, i));
}

void add_values(Row to, Row from, float scale) {
  for (int64_t i = 0; i < to.size; i += kLanes) store(to, i, hn::MulAdd(splat(scale), load(from, i), load(to, i)));
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(scale_values);
HWY_EXPORT(add_values);

void scale_row(Row to, Row from, float scale) { HWY_DYNAMIC_DISPATCH(scale_values)(to, from, scale); }
void add_row(Row to, Row from, float scale) { HWY_DYNAMIC_DISPATCH(add_values)(to, from, scale); }

}  // namespace preftune::cpu
#endif
