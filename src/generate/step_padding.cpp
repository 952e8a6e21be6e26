#include "generate/step_padding.h"

#include <algorithm>
#include <bit>

namespace preftune::generate {

// Steps of a page, so that one page has a slot for each token of padding.
int64_t padded_step_size(int64_t sequences, int64_t most) {
  const auto doubled = static_cast<int64_t>(std::bit_ceil<uint64_t>(sequences));
  return std::min({most, doubled, round_up(sequences, op::kPageTokens)});
}

data::PackedTokens pad_decode_step(data::PackedTokens step, const CacheLimits& limits) {
  auto slot = static_cast<int32_t>(step.pages.size() * op::kPageTokens);
  step.pages.push_back(static_cast<int32_t>(limits.pages));
  for (const int64_t size = padded_step_size(std::ssize(step.ids), limits.sequences); std::ssize(step.ids) < size;) {
    step.append(data::Tokens{0});
    step.segments.back().key_begin = slot++;
    // A text's first token reads no state, so they may share the row.
    step.state_rows.push_back(static_cast<int32_t>(limits.states()));
  }
  return step;
}

}  // namespace preftune::generate
