#include "rl/rollout_watch.h"

#include <gmock/gmock.h>

namespace preftune::rl {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Two completions of 20 tokens, whose rewards differ by so much.
data::Example group_with(double difference) {
  data::Example row{.prompt = {0}};
  for (const double reward : {0.0, difference})
    row.completions.push_back({.tokens = data::Tokens(20), .rollout = data::Rollout{.ended = true, .reward = reward}});
  return row;
}

// Of steps in which the KL of a completion takes these values.
std::vector<std::string> warnings_about_kl(const std::vector<double>& values) {
  RolloutWatch watch({}, false);
  data::Example row = group_with(1);
  std::vector<std::string> warnings;
  for (int64_t step = 0; const double kl : values)
    std::ranges::move(watch.observe(++step, {&row}, objectives::KlPenalty{kl, "kl_coef"}),
                      std::back_inserter(warnings));
  return warnings;
}

// Of steps with two groups, in one of which the rewards differ by these values.
std::vector<std::string> warnings_about_rewards(const std::vector<double>& differences) {
  RolloutWatch watch({}, false);
  std::vector<std::string> warnings;
  for (int64_t step = 0; const double difference : differences) {
    std::vector<data::Example> rows{group_with(0), group_with(difference)};
    std::ranges::move(watch.observe(++step, data::batch_of(rows), std::nullopt), std::back_inserter(warnings));
  }
  return warnings;
}

TEST(RolloutWatch, WarnsOnceOfAKlThatStaysNegative) {
  EXPECT_THAT(warnings_about_kl({0, -3, -3, 0.1, -3, -3, -3, -3}), IsEmpty());
  EXPECT_THAT(warnings_about_kl({0, -0.1, -0.1, -0.1, -0.1, -0.1}), IsEmpty());
  EXPECT_THAT(warnings_about_kl({0, -1, -2, -3, -4, -5, -6, -7}), ElementsAre(HasSubstr("top_k")));
}

TEST(RolloutWatch, WarnsOnceOfALargeKlThatKeepsGrowing) {
  EXPECT_THAT(warnings_about_kl({0, 0.5, 1, 1.5, 2, 2.5, 3}), IsEmpty());
  EXPECT_THAT(warnings_about_kl({20, 18, 16, 14, 12, 10}), IsEmpty());
  EXPECT_THAT(warnings_about_kl({0, 4, 8, 12, 16, 20, 24}), ElementsAre(HasSubstr("Raise kl_coef")));
}

TEST(RolloutWatch, AStepOrTwoOfEqualRewardsIsNoTrouble) {
  EXPECT_THAT(warnings_about_rewards({1, 0, 0, 1, 0}), IsEmpty());
  EXPECT_THAT(warnings_about_rewards({1, 0, 0, 0, 0}), ElementsAre(HasSubstr("at step 4")));
}

}  // namespace
}  // namespace preftune::rl
