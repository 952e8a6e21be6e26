#include "train/online/rollout_watch.h"

#include <gmock/gmock.h>

namespace preftune::train {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// Of steps of 8 answers, each of 20 tokens, in which `name` takes these values.
std::vector<std::string> warnings_about(const std::string& name, const std::vector<double>& values) {
  const JobSettings settings{.online = OnlineSettings{}};
  RolloutWatch watch(settings);
  objectives::Metrics metrics{{"reward_std", 1}, {"completions/mean_length", 20}, {"completions/clipped_ratio", 0}};
  std::vector<std::string> warnings;
  for (int64_t step = 0; const double value : values) {
    metrics[name] = value;
    for (const std::string& warning : watch.observe(++step, 8, metrics)) warnings.push_back(warning);
  }
  return warnings;
}

TEST(RolloutWatch, WarnsOnceOfAKlThatStaysNegative) {
  EXPECT_THAT(warnings_about("objective/kl", {0, -3, -3, 0.1, -3, -3, -3, -3}), IsEmpty());
  EXPECT_THAT(warnings_about("objective/kl", {0, -0.1, -0.1, -0.1, -0.1, -0.1}), IsEmpty());
  EXPECT_THAT(warnings_about("objective/kl", {0, -1, -2, -3, -4, -5, -6, -7}), ElementsAre(HasSubstr("top_k")));
}

TEST(RolloutWatch, WarnsOnceOfALargeKlThatKeepsGrowing) {
  EXPECT_THAT(warnings_about("objective/kl", {0, 0.5, 1, 1.5, 2, 2.5, 3}), IsEmpty());
  EXPECT_THAT(warnings_about("objective/kl", {20, 18, 16, 14, 12, 10}), IsEmpty());
  EXPECT_THAT(warnings_about("objective/kl", {0, 4, 8, 12, 16, 20, 24}), ElementsAre(HasSubstr("Raise kl_coef")));
  EXPECT_THAT(warnings_about("kl", {0, 0.2, 0.4, 0.6, 0.8, 1}), ElementsAre(HasSubstr("Raise beta")));
}

TEST(RolloutWatch, AStepOrTwoOfEqualRewardsIsNoTrouble) {
  EXPECT_THAT(warnings_about("frac_reward_zero_std", {0.5, 1, 1, 0.875, 1}), IsEmpty());
  EXPECT_THAT(warnings_about("frac_reward_zero_std", {0.5, 1, 1, 1, 1}), ElementsAre(HasSubstr("at step 4")));
  EXPECT_THAT(warnings_about("reward_std", {0, 0}), ElementsAre(HasSubstr("at step 1")));
}

}  // namespace
}  // namespace preftune::train
