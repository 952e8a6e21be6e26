#include "tensor/moment_codes.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "base/random.h"

namespace preftune {
namespace {

using Pair = std::pair<float, float>;

MomentBits bits_of(Pair values) {
  return {std::bit_cast<uint32_t>(values.first), std::bit_cast<uint32_t>(values.second)};
}

Pair decoded(uint16_t codes, MomentBits scales) {
  const MomentBits bits = decode_moments(codes, scales);
  return {std::bit_cast<float>(bits.first), std::bit_cast<float>(bits.second)};
}

Pair rounded(Pair values, Pair scales, uint32_t noise) {
  return decoded(encode_moments(bits_of(values), bits_of(scales), noise), bits_of(scales));
}

TEST(MomentCodes, AScaleIsRoundedUpToTwoMantissaBits) {
  for (const auto& [largest, scale] : {Pair{0, 0}, {1, 1}, {1.01F, 1.25F}, {3.6F, 4}, {0.75F, 0.75F}}) {
    EXPECT_EQ(std::bit_cast<float>(moment_scale(std::bit_cast<uint32_t>(largest))), scale);
  }
}

TEST(MomentCodes, RunFromTheScaleDownToZero) {
  const MomentBits ones = bits_of({1, 1});
  EXPECT_EQ(decoded(0xFF7F, ones), Pair(1, 1));
  EXPECT_EQ(decoded(0xFEFE, ones), Pair(-0x1.Fp-1F, 0x1.Fp-1F));
  EXPECT_EQ(decoded(0x7F3F, ones), Pair(0x1p-4F, 0x1p-8F));
  EXPECT_EQ(decoded(0x7E3E, ones), Pair(0x1.Cp-5F, 0x1.Cp-9F));
  EXPECT_EQ(decoded(0x0101, ones), Pair(0x1.8p-20F, 0x1.8p-40F));
  EXPECT_EQ(decoded(0, ones), Pair(0, 0));
}

// A resumed run finds its scales from decoded values, whose largest may have been rounded down.
TEST(MomentCodes, DecodedValuesSurviveAnyScaleThatCoversThem) {
  const MomentBits scales = bits_of({0x1.4p-9F, 0x1.Cp-21F});
  for (uint32_t codes = 0; codes < 65536; ++codes) {
    const Pair values = decoded(codes, scales);
    const MomentBits own = bits_of({std::abs(values.first), values.second});
    for (const MomentBits again : {scales, MomentBits{moment_scale(own.first), moment_scale(own.second)}}) {
      for (const uint32_t noise : {0U, kRoundToNearest, ~0U}) {
        ASSERT_EQ(decoded(encode_moments(bits_of(values), again, noise), again), values) << codes;
      }
    }
  }
}

TEST(MomentCodes, RoundingNeverMuchEnlargesAnUpdate) {
  for (int i = 0; i < 3000; ++i) {
    const float m = std::exp2(-0.02F * i);
    const auto [first, second] = rounded({m, m * m}, {1, 1}, 0xFFFF0000);  // The first up, and the second down.
    ASSERT_LE(first / std::sqrt(second), 1.25 * std::sqrt(1.25)) << m;
  }
}

TEST(MomentCodes, ASecondMomentDecaysByFarLessThanAStep) {
  constexpr int kElements = 1000;
  constexpr int kSteps = 1000;
  for (const float start : {0.5F, 0x1p-20F}) {
    double sum = 0;
    for (int element = 0; element < kElements; ++element) {
      float v = start;
      const RandomStream noise(element);
      for (int step = 0; step < kSteps; ++step) v = rounded({0, 0.999F * v}, {1, 1}, noise.bits(step)).second;
      sum += v / start;
    }
    // With coarse steps an element's deviation is about 0.15, and the mean's 0.005.
    EXPECT_NEAR(sum / kElements, std::pow(0.999, kSteps), 0.02) << start;
  }
}

TEST(MomentBlocks, SlotsCoverEachRowWithOneBlockEach) {
  for (const MomentBlocks blocks :
       {MomentBlocks{1, 256, 512, 999}, {9, 301, 77, 611}, {5, 128, 128, 384}, {300, 2, 3, 7}}) {
    for (int64_t row = 0; row < blocks.rows; ++row) {
      std::set<int64_t> seen;
      int64_t covered = 0;
      for (int64_t slot = 0; slot < blocks.slots_in_row(); ++slot) {
        const Range cols = blocks.columns(row, slot);
        if (cols.empty()) continue;
        const int64_t block = blocks.index(row, cols.begin) / kMomentBlock;
        EXPECT_EQ(std::exchange(covered, cols.end), cols.begin);
        EXPECT_EQ(blocks.index(row, cols.end - 1) / kMomentBlock, block);
        EXPECT_TRUE(seen.insert(block).second);
      }
      EXPECT_EQ(covered, blocks.cols);
    }
  }
  EXPECT_EQ((MomentBlocks{8, 512, 256, 1024}.slots_in_row()), 2);
}

}  // namespace
}  // namespace preftune
