#include "optim/schedule.h"

#include <gmock/gmock.h>

#include <vector>

namespace preftune {
namespace {

void expect_rates(ScheduleKind kind, const std::vector<double>& expected) {
  std::vector<double> rates;
  for (int step = 1; step <= 5; ++step) rates.push_back(Schedule{kind, 12, 2, 5}.rate_at(step));
  EXPECT_THAT(rates, testing::Pointwise(testing::DoubleNear(1e-12), expected));
}

TEST(Schedule, WarmsUpFromZeroAndThenFollowsItsKind) {
  expect_rates(ScheduleKind::kLinear, {0, 6, 12, 8, 4});
  expect_rates(ScheduleKind::kCosine, {0, 6, 12, 9, 3});
  expect_rates(ScheduleKind::kConstantWithWarmup, {0, 6, 12, 12, 12});
  expect_rates(ScheduleKind::kConstant, {12, 12, 12, 12, 12});
}

}  // namespace
}  // namespace preftune
