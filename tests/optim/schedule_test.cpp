#include "optim/schedule.h"

#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "optim/loss_scale.h"

namespace preftune::optim {
namespace {

void expect_rates(ScheduleKind kind, const std::vector<double>& expected) {
  std::vector<double> rates;
  for (int step = 1; step <= 5; ++step) rates.push_back(Schedule{kind, 12, 2, 5}.rate_at(step));
  EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(1e-12), expected));
}

TEST(Schedule, WarmsUpFromZeroAndThenFollowsItsKind) {
  expect_rates(ScheduleKind::kLinear, {0, 6, 12, 8, 4});
  expect_rates(ScheduleKind::kCosine, {0, 6, 12, 9, 3});
  expect_rates(ScheduleKind::kInverseSqrt, {0, 6, 12, 12 * std::sqrt(2.0 / 3), 12 * std::sqrt(2.0 / 4)});
  expect_rates(ScheduleKind::kConstantWithWarmup, {0, 6, 12, 12, 12});
  expect_rates(ScheduleKind::kConstant, {12, 12, 12, 12, 12});
}

TEST(Schedule, DecaysToItsLastRateAndWarmsUpFromZero) {
  const Schedule cosine{ScheduleKind::kCosine, 12, 2, 5, 4};
  EXPECT_DOUBLE_EQ(cosine.rate_at(2), 6);
  EXPECT_DOUBLE_EQ(cosine.rate_at(5), 6);
  EXPECT_DOUBLE_EQ(cosine.rate_at(6), 4);
}

TEST(LossScale, HalvesAtAnOverflowAndDoublesAfterALongCalm) {
  LossScale scale(DType::kFp16);
  for (int i = 1; i < LossScale::kUpdatesBeforeDoubling; ++i) scale.count_update();
  ASSERT_TRUE(scale.lower());
  for (int i = 1; i < LossScale::kUpdatesBeforeDoubling; ++i) scale.count_update();
  EXPECT_EQ(scale.value, LossScale::kFirst / 2);
  scale.count_update();
  EXPECT_EQ(scale.value, LossScale::kFirst);
  EXPECT_FALSE(LossScale(DType::kBf16).lower());
}

}  // namespace
}  // namespace preftune::optim
