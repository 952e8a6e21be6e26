#include <gtest/gtest.h>

#include "base/log.h"
#include "base/random.h"
#include "base/range.h"

namespace preftune {
namespace {

TEST(Split, SharesTileTheRangeAndDifferByOneUnitAtMost) {
  for (const int64_t count : {0, 1, 7, 64, 301}) {
    for (const int64_t parts : {1, 2, 3, 50}) {
      for (const int64_t unit : {1, 8}) {
        int64_t next = 0;
        for (int64_t part = 0; part < parts; ++part) {
          const Range share = split(count, parts, part, unit);
          EXPECT_EQ(share.begin, next);
          EXPECT_TRUE(share.end % unit == 0 || share.end == count);
          EXPECT_LE(share.size(), round_up(ceil_div(count, parts), unit));
          next = share.end;
        }
        EXPECT_EQ(next, count);
      }
    }
  }
}

// Checkpoints rely on this: a resumed run must draw the same order of rows in every release.
TEST(RandomStream, IsSplitMix64) {
  constexpr uint64_t kSeedWithKeyZero = -uint64_t{0x9E3779B97F4A7C15};
  EXPECT_EQ(RandomStream(kSeedWithKeyZero).bits(0), 0xE220A8397B1DCDAF);
  EXPECT_EQ(RandomStream(kSeedWithKeyZero).bits(1), 0x6E789E6AA1B965F4);
}

TEST(RandomStream, ForksAreUncorrelatedStandardNormals) {
  const RandomStream a = RandomStream(1).fork("a");
  const RandomStream b = RandomStream(1).fork("b");
  constexpr int kDraws = 100000;
  double mean = 0;
  double variance = 0;
  double covariance = 0;
  for (int i = 0; i < kDraws; ++i) {
    mean += a.normal(i) / kDraws;
    variance += a.normal(i) * a.normal(i) / kDraws;
    covariance += a.normal(i) * b.normal(i) / kDraws;
  }
  EXPECT_NEAR(mean, 0, 0.015);
  EXPECT_NEAR(variance, 1, 0.02);
  EXPECT_NEAR(covariance, 0, 0.015);
}

TEST(Format, WritesSizesCountsAndTimesForPeople) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(int64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(format_count(999), "999");
  EXPECT_EQ(format_count(-123456), "-123,456");
  EXPECT_EQ(format_duration(59.6), "1:00");
  EXPECT_EQ(format_duration(3723), "1:02:03");
}

}  // namespace
}  // namespace preftune
