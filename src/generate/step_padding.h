// A GPU replays a decode step as a graph, which holds the number of sequences. So that a finished sequence does not
// cost a new graph, steps are padded to a few sizes. The padding is texts of one token, whose keys and states go to a
// page and a state row beyond the batcher's.
#pragma once

#include <cstdint>

#include "data/packing.h"
#include "generate/settings.h"

namespace preftune::generate {

// Of the cache, beyond its limits.
inline constexpr int64_t kPaddingPages = 1;
inline constexpr int64_t kPaddingStates = 1;

// 1, 2, 4, 8, 16, 32, and from there each multiple of 32, but never more than `most`.
int64_t padded_step_size(int64_t sequences, int64_t most);

// `step` has one token in each segment, and a page table of limits.pages entries.
data::PackedTokens pad_decode_step(data::PackedTokens step, const CacheLimits& limits);

}  // namespace preftune::generate
