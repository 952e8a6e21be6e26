#include "generate/sampler.h"

#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "base/error.h"

namespace preftune {
namespace {

// Of logits whose probabilities are 0.1, 0.4, 0.2 and 0.3.
void expect_shares(const SamplingSettings& settings, const std::vector<double>& expected) {
  const std::vector<float> logits{std::log(1.0F), std::log(4.0F), std::log(2.0F), std::log(3.0F)};
  constexpr int kDraws = 1000;
  std::vector<double> shares(logits.size());
  for (int i = 0; i < kDraws; ++i) shares.at(sample_token(logits, settings, (i + 0.5) / kDraws)) += 1.0 / kDraws;
  EXPECT_THAT(shares, testing::Pointwise(testing::DoubleNear(1.0 / kDraws), expected));
}

TEST(Sampler, DrawsInProportionToTheTemperedProbabilities) {
  expect_shares({}, {0.1, 0.4, 0.2, 0.3});
  expect_shares({.temperature = 0.5}, {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0});
  expect_shares({.temperature = 0}, {0, 1, 0, 0});
}

TEST(Sampler, TopKAndTopPKeepOnlyTheLikeliest) {
  expect_shares({.top_k = 2}, {0, 4 / 7.0, 0, 3 / 7.0});
  expect_shares({.top_p = 0.75}, {0, 4 / 9.0, 2 / 9.0, 3 / 9.0});
  expect_shares({.top_k = 2, .top_p = 0.5}, {0, 1, 0, 0});
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) { EXPECT_THROW(sample_token(std::vector{1.0F, NAN}, {}, 0.5), Error); }

}  // namespace
}  // namespace preftune
