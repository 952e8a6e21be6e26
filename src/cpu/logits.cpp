#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/logits.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

struct Capped {
  Vector value;
  Vector slope;
};

HWY_INLINE Capped apply_cap(float cap, Vector logits) {
  if (cap <= 0) return {logits, splat(1)};
  const Vector t = tanh(logits * splat(1 / cap));
  return {splat(cap) * t, hn::NegMulAdd(t, t, splat(1))};
}

HWY_INLINE Vector load_logits(Row logits, int64_t at) {
  if (HWY_LIKELY(at + kLanes <= logits.size)) return load_whole(logits, at);
  return hn::IfThenElse(hn::FirstN(kFloats, logits.size - at), load(logits, at), splat(kLowest));
}

// A row is read from memory once, in pieces that stay in the cache between the maximum and the sum.
void logit_statistics(const op::LogitStatistics& op, Range rows) {
  constexpr int64_t kPiece = 64 * kLanes;
  const float cap = op.soft_cap;
  std::array<float, kPiece> capped{};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float largest = kLowest;
    double total = 0;
    for (int64_t begin = 0; begin < op.logits.cols; begin += kPiece) {
      Row piece = row_of(op.logits.row<float>(row) + begin, std::min(kPiece, op.logits.cols - begin));
      if (cap > 0) {
        for (int64_t i = 0; i < piece.size; i += kLanes) store(capped.data() + i, apply_cap(cap, load(piece, i)).value);
        piece.data = capped.data();
      }
      Vector maxima = splat(largest);
      for (int64_t i = 0; i < piece.size; i += kLanes) maxima = hn::Max(maxima, load_logits(piece, i));
      const float maximum = hn::GetLane(hn::MaxOfLanes(kFloats, maxima));
      if (maximum != largest) total *= std::exp(double{largest} - maximum);
      largest = maximum;
      const Vector shift = splat(largest == kLowest ? 0 : largest);
      Vector sums = splat(0);
      for (int64_t i = 0; i < piece.size; i += kLanes) sums = sums + exp(load_logits(piece, i) - shift);
      total += sum_of(sums);
    }
    const int32_t label = op.labels.row<int32_t>()[row];
    auto* const out = op.out.row<float>(row);
    out[0] = largest;
    out[1] = static_cast<float>(total);
    out[3] = 0;
    out[2] = label < 0 ? 0 : hn::GetLane(apply_cap(cap, splat(op.logits.row<float>(row)[label])).value);
  }
}

void logit_gradient(const op::LogitGradient& op, Range rows) {
  const float cap = op.soft_cap;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(op.out, row);
    const Row logits = row_of(op.logits.row<float>(row), out.size);
    const float log_sum_exp = op.log_sum_exp.row<float>()[row];
    const float weight = op.weights.row<float>()[row];
    const int32_t label = op.labels.row<int32_t>()[row];
    const Capped of_label = apply_cap(cap, splat(label < 0 ? 0 : op.logits.row<float>(row)[label]));
    for (int64_t i = 0; i < out.size; i += kLanes) {
      const Capped logit = apply_cap(cap, load(logits, i));
      store(out, i, splat(-weight) * logit.slope * exp(logit.value - splat(log_sum_exp)));
    }
    if (label < 0) continue;
    const float at_label = -weight * std::expm1(hn::GetLane(of_label.value) - log_sum_exp);
    store(row_of(op.out, row, {label, label + 1}), 0, splat(at_label) * of_label.slope);
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(logit_statistics);
HWY_EXPORT(logit_gradient);

void run(Workers& workers, const op::LogitStatistics& op) {
  workers.for_blocks(Blocks::of_rows(op.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(logit_statistics)(op, block.rows); });
}

void run(Workers& workers, const op::LogitGradient& op) {
  workers.for_blocks(Blocks::of_rows(op.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(logit_gradient)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
