// Cuts a row of tokens to the limits on its length.
#pragma once

#include "data/example.h"
#include "data/row_encoder.h"
#include "data/settings.h"

namespace preftune::data {

struct Cuts {
  bool prompt = false;
  bool answer = false;
  bool lacks_room = false;  // What a prompt must keep leaves none. The row was cut as plain text.
};

// The prompt loses its oldest tokens, or its newest, as far as needed and allowed. Then each answer loses its end. A
// prompt that has no answers yet keeps `limits.prompt` tokens.
Cuts cut_to_fit(Example& row, const LengthLimits& limits);

// The same for the row that `encoder` made of `text`. A conversation loses its oldest exchanges, and then text within
// its turns, so its instructions and all that the template writes survive. For a reward model a cut answer keeps its
// last token: that is where a reward is read, and it closes every other text too.
Cuts cut_to_fit(Example& row, const RowText& text, const RowEncoder& encoder, const LengthLimits& limits,
                bool for_reward);

}  // namespace preftune::data
