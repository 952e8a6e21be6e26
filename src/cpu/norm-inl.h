// The norm of one run of values, and its gradient, for the residual stream's norms and the group norms alike.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_NORM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_NORM_INL_H
#undef PREFTUNE_CPU_NORM_INL_H
#else
#define PREFTUNE_CPU_NORM_INL_H
#endif

#include <cmath>

#include "backend/operations.h"
#include "cpu/row_sum-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

// An fp32 vector, which is empty if it was left out.
HWY_INLINE Row parameter_row(const Tensor& vector) { return row_of(vector.row<float>(), vector.size()); }

// The y of op::NormKind. The mean is taken off before anything is squared, which keeps the variance's digits.
class Centred {
 public:
  HWY_INLINE Centred(Row x, op::NormKind kind) : x_(x) {
    if (!kind.layer_norm) return;
    RowSum sums;
    for (int64_t i = 0; i < x.size; i += kLanes) sums.add(load(x, i));
    mean_ = sums.total() / x.size;
  }

  // Lanes beyond the end are zero.
  HWY_INLINE Vector at(int64_t i) const {
    if (HWY_LIKELY(i + kLanes <= x_.size)) return load_whole(x_, i) - splat(mean_);
    return hn::IfThenElseZero(hn::FirstN(kFloats, x_.size - i), load(x_, i) - splat(mean_));
  }

  HWY_INLINE float rstd(float epsilon) const {
    RowSum squares;
    for (int64_t i = 0; i < x_.size; i += kLanes) {
      const Vector y = at(i);
      squares.add(y * y);
    }
    return 1 / std::sqrt(squares.total() / x_.size + epsilon);
  }

 private:
  Row x_;
  float mean_ = 0;
};

// out = norm(in). Returns the inverse scale.
template <class Op>
HWY_INLINE float normalise(const Op& op, Row out, Row in) {
  const Row weight = parameter_row(op.weight);
  const Row bias = parameter_row(op.bias);
  const Vector offset = splat(op.kind.weight_offset);
  const Centred y(in, op.kind);
  const float inverse = y.rstd(op.epsilon);
  for (int64_t i = 0; i < out.size; i += kLanes) {
    const Vector scaled = y.at(i) * splat(inverse) * (offset + load(weight, i));
    store(out, i, bias.size > 0 ? scaled + load(bias, i) : scaled);
  }
  return inverse;
}

// With x the normed run and g = out_gradient * (offset + weight), the input's gradient is
// rstd (g - x mean(g x)), and less rstd mean(g) in a centred norm.
class NormGradient {
 public:
  // Also adds out_gradient * x to `weight_sums`, unless that is empty.
  template <class Op>
  HWY_INLINE NormGradient(const Op& op, Centred y, float inverse, Row out_gradient, Row weight_sums)
      : y_(y),
        out_gradient_(out_gradient),
        weight_(parameter_row(op.weight)),
        offset_(op.kind.weight_offset),
        inverse_(inverse) {
    RowSum sums;
    RowSum products;
    for (int64_t i = 0; i < weight_.size; i += kLanes) {
      const Vector x = y.at(i) * splat(inverse);
      const Vector incoming = load(out_gradient, i);
      const Vector g = incoming * weight_at(i);
      sums.add(g);
      products.add(g * x);
      if (weight_sums.size > 0) store(weight_sums, i, hn::MulAdd(incoming, x, load(weight_sums, i)));
    }
    along_ = products.total() / weight_.size * inverse;
    if (op.kind.layer_norm) mean_ = sums.total() / weight_.size;
  }

  HWY_INLINE Vector at(int64_t i) const {
    const Vector g = hn::MulSub(load(out_gradient_, i), weight_at(i), splat(mean_));
    return hn::NegMulAdd(y_.at(i), splat(along_), g) * splat(inverse_);
  }

 private:
  HWY_INLINE Vector weight_at(int64_t i) const { return splat(offset_) + load(weight_, i); }

  Centred y_;
  Row out_gradient_;
  Row weight_;
  float offset_;
  float inverse_;
  float along_ = 0;
  float mean_ = 0;
};

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
