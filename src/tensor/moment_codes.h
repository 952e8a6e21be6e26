// AdamW's two moments in a byte each. The 256 neighbouring elements of a block share a scale for each moment: their
// largest magnitude, rounded up to two mantissa bits. A code counts steps down from that scale, along the fp32 numbers
// that have four mantissa bits for the first half of the codes, and two for the rest.
//
//                   sign   octaves in 16 steps   octaves in 4 steps   below those
//   first moment    yes    4                     15.5                 zero
//   second moment   no     8                     31.5                 the smallest code, unless it is zero
//
// So the first moment is never much overstated, nor the second much understated, and their ratio cannot blow up. The
// values do not move with the scale, and a smaller scale only adds to them: decoded moments encode without loss.
//
// Floats are passed as their bits, so that one definition serves the host and every device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "base/range.h"

namespace preftune::inline tensor {

inline constexpr int64_t kMomentBlock = 256;

struct MomentBits {
  uint32_t first = 0;
  uint32_t second = 0;
};

namespace moment_codes {

inline constexpr uint32_t kMagnitude = 0x7FFFFFFF;
inline constexpr int kFineShift = 19;
inline constexpr int kCoarseShift = 21;

// The distance from the scale in bits, stretched fourfold over the fine steps, so that all steps have one length.
constexpr int32_t steps_to(uint32_t value, uint32_t scale, int32_t fine_steps, uint32_t noise) {
  const int32_t distance = std::max(0, static_cast<int32_t>(scale - (value & kMagnitude)));
  const uint32_t stretched = static_cast<uint32_t>(distance) + 3 * std::min(distance, fine_steps << kFineShift);
  return static_cast<int32_t>((stretched + (noise << (kCoarseShift - 16))) >> kCoarseShift);
}

constexpr uint32_t value_at(int32_t steps, uint32_t scale, int32_t fine_steps) {
  return scale - (steps << kCoarseShift) + 3 * (std::min(steps, fine_steps) << kFineShift);
}

}  // namespace moment_codes

// The scale of a block whose largest magnitude is this.
constexpr uint32_t moment_scale(uint32_t largest) {
  constexpr uint32_t kDropped = (1U << moment_codes::kCoarseShift) - 1;
  return (largest + kDropped) & ~kDropped;
}

// The first moment's code is the low byte. A magnitude that lies the fraction f of the way from one value down to the
// next takes the lower if f + n / 65536 >= 1, where n is the low half of `noise` for the first moment, and the high
// half for the second. Uniform noise thus rounds without bias, which lets a moment follow changes far smaller than a
// step.
constexpr uint16_t encode_moments(MomentBits values, MomentBits scales, uint32_t noise) {
  const int32_t first = 127 - moment_codes::steps_to(values.first, scales.first, 64, noise & 0xFFFF);
  const int32_t second = 255 - moment_codes::steps_to(values.second, scales.second, 128, noise >> 16);
  const uint32_t low =
      first <= 0 || (values.first & moment_codes::kMagnitude) == 0 ? 0 : (values.first >> 31 << 7) | first;
  const uint32_t high = values.second == 0 ? 0 : std::max(1, second);
  return static_cast<uint16_t>(high << 8 | low);
}

inline constexpr uint32_t kRoundToNearest = 0x80008000;

constexpr MomentBits decode_moments(uint16_t codes, MomentBits scales) {
  const int32_t first = codes & 127;
  const int32_t second = codes >> 8;
  const uint32_t sign = (codes & 128U) << 24;
  return {sign | (first == 0 ? 0 : moment_codes::value_at(127 - first, scales.first, 64)),
          second == 0 ? 0 : moment_codes::value_at(255 - second, scales.second, 128)};
}

// How blocks fall on a rectangle of a global tensor. They are counted in that tensor, row after row, so they are the
// same however it is divided. Each row of the rectangle has a slot for each block that it touches, and perhaps a spare.
struct MomentBlocks {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t first_index = 0;  // Of the rectangle's first element, in the global tensor.
  int64_t global_cols = 0;

  constexpr int64_t index(int64_t row, int64_t col = 0) const { return first_index + row * global_cols + col; }

  constexpr int64_t slots_in_row() const {
    const int64_t period = rows > 1 ? std::gcd(global_cols, kMomentBlock) : kMomentBlock;
    return cols == 0 ? 0 : ceil_div(kMomentBlock - period + first_index % period + cols, kMomentBlock);
  }

  // Empty for a spare slot.
  constexpr Range columns(int64_t row, int64_t slot) const {
    const int64_t begin = slot * kMomentBlock - index(row) % kMomentBlock;
    return intersect({begin, begin + kMomentBlock}, {0, cols});
  }
};

}  // namespace preftune::inline tensor
