// The operations that pick tokens from a rank's share of the logits. The rules at the top of operations.h hold.
#pragma once

#include "backend/operations.h"

namespace preftune::op {

// The columns that may be picked. Their logits count as in LogitStatistics.
struct Candidates {
  Tensor logits;      // fp32 [rows, share], raw
  Tensor suppressed;  // int32 [rows, n], optional: the columns that are no candidates, or negative numbers
  float soft_cap = 0;
  float scale = 1;
};

// In (0, 1). It is finest near 0, where it decides whether an unlikely token wins.
constexpr float noise_uniform(uint32_t key_low, uint32_t key_high, uint32_t token) {
  const auto bits = static_cast<int32_t>(mix_bits(mix_bits(token ^ key_low) + key_high) >> 1);
  // The highest values would round to 1. A comparison would keep the compiler from vectorising this.
  return (static_cast<float>(bits - (bits >> 23)) + 0.5F) * 0x1p-31F;
}

// For each row, of the candidates whose logit is at least the threshold, the first with the highest score:
//   logit - log(-log(1 - noise_uniform(keys[row], token))), or without keys the logit alone.
// The second term is Gumbel noise, between -3 and 23, so a token wins with its probability under the softmax.
// With no such candidate the score and the logit are -infinity, and the token is -1.
struct SampleLogits {
  // kNotFinite is 1 if any raw logit of the row is not finite, and the other columns then mean nothing. Else it is 0.
  enum Column : uint8_t { kScore, kLogit, kToken, kNotFinite, kColumns };

  Tensor out;  // fp32 [rows, kColumns]
  Candidates candidates;
  Tensor keys;               // int32 [rows, 2], optional
  Tensor thresholds;         // fp32 [1, rows], optional
  uint32_t first_token = 0;  // Of column 0. Tokens are below 2^24.
};

struct Filters {
  // SampleLogits's noise spans less than this, so a token so far below the likeliest is never drawn, nor kept.
  static constexpr float kDeepest = 32;

  int64_t top_k = 0;  // If positive: so many of the likeliest candidates.
  float top_p = 1;    // Of those, the fewest that hold this share of their probability.
  // Of those, the ones whose logit is at most this far below the largest: -log(min_p).
  float depth = kDeepest;
};

// For each row, the lowest logit that the filters keep, or infinity where there is no candidate. Tokens that tie stay
// together. Here the columns are a whole vocabulary.
struct FilterThresholds {
  Tensor out;  // fp32 [1, rows]
  Candidates candidates;
  Filters filters;
};

// out = the logits after the soft cap. Where a row's bit of `seen` is set, a positive one is then divided by the
// penalty, and a negative one multiplied by it.
struct PenalizeRepeats {
  static constexpr int kBitsInWord = 32;

  Tensor out;     // fp32 [rows, share]
  Tensor logits;  // fp32 [rows, share], raw
  Tensor seen;    // int32 [rows, ceil(share / kBitsInWord)]: column c has bit c % kBitsInWord of word c / kBitsInWord
  float soft_cap = 0;
  float penalty = 1;
};

}  // namespace preftune::op
