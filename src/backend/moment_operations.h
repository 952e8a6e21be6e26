// AdamW on moments of a byte each (tensor/moment_codes.h), under the general rules of operations.h.
#pragma once

#include <cstdint>

#include "backend/operations.h"
#include "tensor/moment_codes.h"

namespace preftune::op {

// The moments of a rectangle [rows, n] of a global tensor. Zeros in `codes` and `scales` stand for moments of zero.
//
// A block is split if its scale depends on elements outside its slot: in another row, another rectangle or another
// rank. The caller gives every part of such a block the largest of the scales that MomentScales finds for the parts.
struct QuantisedMoments {
  MomentBlocks blocks;
  Tensor codes;         // int32 [rows, ceil(n / 2)]: 16 bits an element
  Tensor scales;        // fp32 [rows, 2 * slots in a row]: each slot's, for the first and the second moment
  Tensor split_slots;   // int32 [1, splits], ascending, optional: each is row * slots in a row + slot, and no spare
  Tensor split_scales;  // fp32 [splits, 2], optional
};

// split_scales = the scales that the split slots would have after `step`, each from its own elements. It changes
// nothing else.
struct MomentScales {
  AdamW step;  // As in AdamW8.
  QuantisedMoments moments;
};

// Decodes the moments, makes the step, and encodes the new ones with moment_noise() and new scales: `split_scales` in
// split slots, and their own elsewhere. The weights move by the new moments as they are before that rounding.
struct AdamW8 {
  AdamW step;  // Its tensors are [rows, n], and its moments are left out.
  QuantisedMoments moments;
  uint32_t seed = 0;
  Tensor row_seeds;  // int32 [1, rows], optional: added to `seed`. With them, each row can be a tensor of its own.
};

// For the element with this index in the global tensor.
constexpr uint32_t moment_noise(uint32_t seed, int64_t index) { return mix_bits(static_cast<uint32_t>(index) + seed); }

}  // namespace preftune::op
