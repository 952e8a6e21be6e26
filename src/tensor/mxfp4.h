// OCP's MXFP4 format. A row is cut into blocks of 32 values, which share a power of two as their scale (E8M0), and each
// value is one of 16 codes (E2M1).
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace preftune::inline tensor {

inline constexpr int64_t kMxfp4Block = 32;

inline constexpr std::array<float, 16> kMxfp4Codes{0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,  4.0F,  6.0F,
                                                   -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F, -4.0F, -6.0F};

// 2^(byte - 127), or NaN for 255. The smallest is subnormal in fp32.
constexpr float mxfp4_scale(uint8_t byte) {
  return std::bit_cast<float>(byte == 0 ? 0x00400000U : byte == 255 ? 0x7FC00000U : uint32_t{byte} << 23);
}

}  // namespace preftune::inline tensor
