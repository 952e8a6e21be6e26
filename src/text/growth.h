// How much a tokenizer's steps may lengthen a text. Each step could double it, so that a few would fill the memory.
#pragma once

#include <cstddef>

#include "base/error.h"

namespace preftune::text {

// NFKC makes at most 11 bytes of one, and ByteLevel two.
inline void check_growth(size_t bytes_before, size_t bytes_after) {
  constexpr size_t kMaxFactor = 32;
  constexpr size_t kAllowance = 1024;  // For what is put in front of a short text.
  if (bytes_after <= kMaxFactor * bytes_before + kAllowance) return;
  throw InputError("the tokenizer's steps make a text over {} times as long. Check its tokenizer.json.", kMaxFactor);
}

}  // namespace preftune::text
