// Picks the next token from a row of logits.
#pragma once

#include <cstdint>
#include <span>

namespace preftune {

struct SamplingSettings {
  double temperature = 1;  // Zero always picks the likeliest token.
  int64_t top_k = 0;       // If positive, only so many of the likeliest tokens may be picked.
  double top_p = 1;        // Of those, only the fewest whose probabilities add up to this.
};

// `draw` is uniform in [0, 1).
int32_t sample_token(std::span<const float> logits, const SamplingSettings& settings, double draw);

}  // namespace preftune
