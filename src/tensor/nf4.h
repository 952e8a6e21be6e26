// bitsandbytes' NF4 format. A matrix is read row by row in blocks of 64, so a block may span rows, and ranks. A block
// keeps its largest magnitude as its scale, and each value becomes the index of the nearest of 16 codes.
#pragma once

#include <array>
#include <cstdint>

namespace preftune::inline tensor {

inline constexpr int64_t kNf4Block = 64;
// Double quantisation stores the scales, less their mean, as bytes in blocks of this many.
inline constexpr int64_t kNf4ScaleBlock = 256;

inline constexpr std::array<float, 16> kNf4Codes{-1.0F,
                                                 -0.6961928009986877F,
                                                 -0.5250730514526367F,
                                                 -0.39491748809814453F,
                                                 -0.28444138169288635F,
                                                 -0.18477343022823334F,
                                                 -0.09105003625154495F,
                                                 0.0F,
                                                 0.07958029955625534F,
                                                 0.16093020141124725F,
                                                 0.24611230194568634F,
                                                 0.33791524171829224F,
                                                 0.44070982933044434F,
                                                 0.5626170039176941F,
                                                 0.7229568362236023F,
                                                 1.0F};

}  // namespace preftune::inline tensor
