// Cuts a row of tokens to the limits on its length.
#pragma once

#include "data/row.h"
#include "data/settings.h"

namespace preftune {

struct Cuts {
  bool prompt = false;
  bool answer = false;
};

// The prompt loses its oldest tokens, or its newest, as far as needed and allowed. Then each answer loses its end. A
// prompt that has no answers yet keeps `limits.prompt` tokens.
Cuts cut_to_fit(Row& row, const LengthLimits& limits);

// The same, but a cut answer keeps its last token. That is where a reward is read, and it closes every other text too.
Cuts cut_for_reward(Row& row, const LengthLimits& limits);

}  // namespace preftune
