// How the back ends find a row's op::FilterThresholds without sorting. A bracket around the last token that is kept
// narrows sixteenfold with each histogram of the row, until it holds no other token: first for top-k, then for top-p.
//
//   ThresholdSearch search(filters, largest);
//   while (!search.done()) search.narrow(the histogram at search.edge(0), search.edge(1), ...);
//
// It is constexpr, and indexes by constants once its loops are unrolled, so that a kernel can keep it in registers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/sampling_operations.h"

namespace preftune::op {

class ThresholdSearch {
 public:
  static constexpr int kEdges = 16;

  // For each edge, over the candidates whose logit is at least that: their number, and the sum of exp(logit - largest).
  struct Histogram {
    float counts[kEdges] = {};
    float masses[kEdges] = {};
  };

  constexpr ThresholdSearch(const Filters& filters, float largest)
      : filters_(filters), largest_(largest), low_(largest - Filters::kDeepest) {
    begin(Stage::kTopK);
  }

  constexpr bool done() const { return stage_ == Stage::kDone; }
  constexpr float edge(int index) const { return low_ + (high_ - low_) * (static_cast<float>(index) / kEdges); }

  // Once it is done: the filters keep the candidates from here up.
  constexpr float bound() const { return std::max(low_, largest_ - filters_.depth); }

  constexpr void narrow(const Histogram& histogram) {
    const bool by_mass = stage_ == Stage::kTopP;
    if (rounds_++ == 0) target_ = by_mass ? filters_.top_p * histogram.masses[0] : static_cast<float>(filters_.top_k);
    ThresholdSearch next = *this;
    float count = 0;
    float measured = 0;
    bool reached = true;
    for (int i = 0; i < kEdges; ++i) {
      const float at_edge = by_mass ? histogram.masses[i] : histogram.counts[i];
      const bool reaches = reached && (i == 0 || at_edge >= target_);
      if (reaches) {
        next.low_ = edge(i);
        count = histogram.counts[i];
        measured = at_edge;
      } else if (reached) {
        next.high_ = edge(i);
        next.count_from_high_ = histogram.counts[i];
      }
      reached = reaches;
    }
    *this = next;
    const float middle = edge(kEdges / 2);
    if (count - count_from_high_ <= 1 || measured <= target_ || middle <= low_ || middle >= high_ ||
        rounds_ == kMostRounds) {
      begin(by_mass ? Stage::kDone : Stage::kTopP);
    }
  }

 private:
  enum class Stage : uint8_t { kTopK, kTopP, kDone };

  // Logits that so many histograms do not separate are within 3e-11, and count as tied.
  static constexpr int kMostRounds = 10;

  constexpr void begin(Stage stage) {
    if (stage == Stage::kTopK && filters_.top_k <= 0) stage = Stage::kTopP;
    if (stage == Stage::kTopP && filters_.top_p >= 1) stage = Stage::kDone;
    stage_ = stage;
    high_ = largest_ + 0x1p-6F * std::max(1.0F, std::max(largest_, -largest_));
    count_from_high_ = 0;
    rounds_ = 0;
  }

  Filters filters_;
  float largest_;
  float low_;       // The candidates from here up reach the target,
  float high_ = 0;  // and those from here up do not.
  float count_from_high_ = 0;
  float target_ = 0;
  int rounds_ = 0;
  Stage stage_ = Stage::kTopK;
};

}  // namespace preftune::op
