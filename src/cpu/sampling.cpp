#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/threshold_search.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sampling.cpp"
#include <hwy/foreach_target.h>

#include "cpu/counted_logit-inl.h"
#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();
constexpr int64_t kPiece = 512;

// A run of a row's logits as they count, in whole vectors. What is no candidate is -infinity.
struct Piece {
  HWY_INLINE Piece(const op::Candidates& from, int64_t row, int64_t begin)
      : size(std::min(kPiece, from.logits.cols - begin)) {
    const Row raw = row_of(from.logits.row<float>(row) + begin, size);
    const float cap = from.soft_cap;
    const Vector scale = splat(from.scale);
    auto all_finite = hn::FirstN(kFloats, kLanes);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vector z = load(raw, i);
      all_finite = hn::And(all_finite, hn::IsFinite(z));
      store(&logits[i], scale * (cap > 0 ? splat(cap) * tanh(z * splat(1 / cap)) : z));
    }
    finite = hn::AllTrue(kFloats, all_finite);
    std::fill(logits.begin() + size, logits.begin() + round_up(size, kLanes), kLowest);
    for (int64_t i = 0; i < from.suppressed.cols; ++i) {
      const int64_t at = from.suppressed.row<int32_t>(row)[i] - begin;
      if (at >= 0 && at < size) logits[at] = kLowest;
    }
  }

  std::array<float, kPiece> logits;
  int64_t size;
  bool finite;
};

// The noise is below -log(u), so a token can lead only if u < exp(logit - the leader's score). Few pass that test, and
// only they need logarithms.
void sample_logits(const op::SampleLogits& op, Range rows) {
  constexpr float kSlack = 0.01F;  // For the roundings on both sides of the test.
  const bool noisy = !op.keys.empty();
  std::array<float, kPiece> uniforms{};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float threshold =
        op.thresholds.empty() ? std::numeric_limits<float>::lowest() : op.thresholds.row<float>()[row];
    float score = kLowest;
    float logit = kLowest;
    int64_t token = -1;
    bool finite = true;
    for (int64_t begin = 0; begin < op.candidates.logits.cols; begin += kPiece) {
      const Piece piece(op.candidates, row, begin);
      finite &= piece.finite;
      const auto first = static_cast<uint32_t>(op.first_token + begin);
      if (noisy) {
        const uint32_t low = op.keys.row<uint32_t>(row)[0];
        const uint32_t high = op.keys.row<uint32_t>(row)[1];
#pragma omp simd
        for (int32_t i = 0; i < kPiece; ++i) uniforms[i] = op::noise_uniform(low, high, first + i);
      }
      for (int64_t i = 0; i < piece.size; i += kLanes) {
        const Vector logits = load(&piece.logits[i]);
        const auto may_lead = noisy ? load(&uniforms[i]) < exp(hn::Min(logits - splat(score), splat(0)) + splat(kSlack))
                                    : logits > splat(score);
        if (hn::AllFalse(kFloats, hn::And(may_lead, logits >= splat(threshold)))) continue;
        for (int64_t j = i; j < i + kLanes; ++j) {
          if (piece.logits[j] < threshold) continue;
          const float own = piece.logits[j] - (noisy ? std::log(-std::log1p(-uniforms[j])) : 0);
          if (own <= score) continue;
          score = own;
          logit = piece.logits[j];
          token = first + j;
        }
      }
    }
    auto* const out = op.out.row<float>(row);
    out[op::SampleLogits::kScore] = score;
    out[op::SampleLogits::kLogit] = logit;
    out[op::SampleLogits::kToken] = static_cast<float>(token);
    out[op::SampleLogits::kNotFinite] = finite ? 0 : 1;
  }
}

// Calls visit(logits) for each vector of a row, as it counts.
template <class Visit>
HWY_INLINE void for_vectors(const op::Candidates& candidates, int64_t row, const Visit& visit) {
  for (int64_t begin = 0; begin < candidates.logits.cols; begin += kPiece) {
    const Piece piece(candidates, row, begin);
    for (int64_t i = 0; i < piece.size; i += kLanes) visit(load(&piece.logits[i]));
  }
}

op::ThresholdSearch::Histogram histogram_of(const op::Candidates& candidates, int64_t row,
                                            const op::ThresholdSearch& search, float largest) {
  constexpr int kEdges = op::ThresholdSearch::kEdges;
  std::array<float, kPiece> kept{};
  std::array<float, kPiece> weights{};
  std::array<double, kEdges> masses{};
  op::ThresholdSearch::Histogram histogram;
  for (int64_t begin = 0; begin < candidates.logits.cols; begin += kPiece) {
    const Piece piece(candidates, row, begin);
    int64_t size = 0;
    for (int64_t i = 0; i < piece.size; i += kLanes) {
      const Vector logits = load(&piece.logits[i]);
      if (hn::AllFalse(kFloats, logits >= splat(search.edge(0)))) continue;
      store(&kept[size], logits);
      store(&weights[size], exp(logits - splat(largest)));
      size += kLanes;
    }
    for (int edge = 0; edge < kEdges && size > 0; ++edge) {
      size_t count = 0;
      Vector mass = splat(0);
      for (int64_t i = 0; i < size; i += kLanes) {
        const auto above = load(&kept[i]) >= splat(search.edge(edge));
        count += hn::CountTrue(kFloats, above);
        mass = mass + hn::IfThenElseZero(above, load(&weights[i]));
      }
      histogram.counts[edge] += static_cast<float>(count);
      masses[edge] += sum_of(mass);
    }
  }
  std::ranges::copy(masses, histogram.masses);
  return histogram;
}

void filter_thresholds(const op::FilterThresholds& op, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Vector highest = splat(kLowest);
    for_vectors(op.candidates, row, [&](Vector logits) HWY_ATTR { highest = hn::Max(highest, logits); });
    const float largest = hn::GetLane(hn::MaxOfLanes(kFloats, highest));
    Vector lowest = splat(-kLowest);
    if (std::isfinite(largest)) {
      op::ThresholdSearch search(op.filters, largest);
      while (!search.done()) search.narrow(histogram_of(op.candidates, row, search, largest));
      const Vector bound = splat(search.bound());
      for_vectors(op.candidates, row, [&](Vector logits) HWY_ATTR {
        lowest = hn::IfThenElse(logits >= bound, hn::Min(lowest, logits), lowest);
      });
    }
    op.out.row<float>()[row] = hn::GetLane(hn::MinOfLanes(kFloats, lowest));
  }
}

// Few tokens have been seen, so only the copy is worth vectors.
void penalize_repeats(const op::PenalizeRepeats& op, Range rows) {
  constexpr int kBits = op::PenalizeRepeats::kBitsInWord;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row raw = row_of(op.logits, row);
    const Row out = row_of(op.out, row);
    for (int64_t i = 0; i < op.out.cols; i += kLanes) store(out, i, count(op.soft_cap, 1, load(raw, i)).value);
    for (int64_t word = 0; word < op.seen.cols; ++word) {
      for (uint32_t bits = op.seen.row<uint32_t>(row)[word]; bits != 0; bits &= bits - 1) {
        const int64_t col = word * kBits + std::countr_zero(bits);
        if (col >= op.out.cols) break;
        float& logit = op.out.row<float>(row)[col];
        logit = logit < 0 ? logit * op.penalty : logit / op.penalty;
      }
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(sample_logits);
HWY_EXPORT(filter_thresholds);
HWY_EXPORT(penalize_repeats);

void run(Workers& workers, const op::SampleLogits& op) {
  workers.for_blocks(Blocks::of_rows(op.candidates.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(sample_logits)(op, block.rows); });
}

void run(Workers& workers, const op::FilterThresholds& op) {
  workers.for_blocks(Blocks::of_rows(op.candidates.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(filter_thresholds)(op, block.rows); });
}

void run(Workers& workers, const op::PenalizeRepeats& op) {
  workers.for_blocks(Blocks::of_rows(op.logits),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(penalize_repeats)(op, block.rows); });
}

}  // namespace preftune::cpu
#endif
