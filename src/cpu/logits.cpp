#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/logits.cpp"
#include <hwy/foreach_target.h>

#include "cpu/counted_logit-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

HWY_INLINE Vector load_logits(Row logits, int64_t at) {
  if (HWY_LIKELY(at + kLanes <= logits.size)) return load_whole(logits, at);
  return hn::IfThenElse(hn::FirstN(kFloats, logits.size - at), load(logits, at), splat(kLowest));
}

// A row is read from memory once, in pieces that stay in the cache between the maximum and the sum.
void logit_statistics(const op::LogitStatistics& op, Range rows) {
  constexpr int64_t kPiece = 64 * kLanes;
  const float cap = op.soft_cap;
  const float scale = op.scale;
  std::array<float, kPiece> counted{};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int32_t label = op.labels.row<int32_t>()[row];
    float largest = kLowest;
    float of_label = 0;
    double total = 0;
    double weighted = 0;
    for (int64_t begin = 0; begin < op.logits.cols; begin += kPiece) {
      Row piece = row_of(op.logits.row<float>(row) + begin, std::min(kPiece, op.logits.cols - begin));
      if (cap > 0 || scale != 1) {
        for (int64_t i = 0; i < piece.size; i += kLanes) {
          store(counted.data() + i, count(cap, scale, load(piece, i)).value);
        }
        piece.data = counted.data();
      }
      // From the very values of which the maximum is taken, so that the two are equal where the label is the largest.
      if (label >= begin && label < begin + piece.size) of_label = static_cast<const float*>(piece.data)[label - begin];
      Vector maxima = splat(largest);
      for (int64_t i = 0; i < piece.size; i += kLanes) maxima = hn::Max(maxima, load_logits(piece, i));
      const float maximum = hn::GetLane(hn::MaxOfLanes(kFloats, maxima));
      if (maximum != largest && largest != kLowest) {
        const double drop = double{largest} - maximum;
        const double factor = std::exp(drop);
        weighted = factor * (weighted + drop * total);
        total *= factor;
      }
      largest = maximum;
      const Vector shift = splat(largest == kLowest ? 0 : largest);
      Vector sums = splat(0);
      Vector weighted_sums = splat(0);
      for (int64_t i = 0; i < piece.size; i += kLanes) {
        const Vector gap = load_logits(piece, i) - shift;
        const Vector term = exp(gap);
        sums = sums + term;
        // Below the floor the term is zero, which times -infinity would be NaN.
        weighted_sums = hn::MulAdd(hn::Max(gap, splat(kExpFloor)), term, weighted_sums);
      }
      total += sum_of(sums);
      weighted += sum_of(weighted_sums);
    }
    auto* const out = op.out.row<float>(row);
    out[op::LogitStatistics::kLargest] = largest;
    out[op::LogitStatistics::kSumOfExponentials] = static_cast<float>(total);
    out[op::LogitStatistics::kLabelLogit] = of_label;
    out[op::LogitStatistics::kWeightedLogits] = static_cast<float>(weighted);
  }
}

void logit_gradient(const op::LogitGradient& op, Range rows) {
  const float cap = op.soft_cap;
  const float scale = op.scale;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row out = row_of(op.out, row);
    const Row logits = row_of(op.logits.row<float>(row), out.size);
    const float log_sum_exp = op.log_sum_exp.row<float>()[row];
    const float weight = op.weights.row<float>()[row];
    const int32_t label = op.labels.row<int32_t>()[row];
    const Counted of_label = count(cap, scale, splat(label < 0 ? 0 : op.logits.row<float>(row)[label]));
    for (int64_t i = 0; i < out.size; i += kLanes) {
      const Counted logit = count(cap, scale, load(logits, i));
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
