#include "generate/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "base/random.h"
#include "cpu/cpu_backend.h"
#include "generate/test_world.h"

namespace preftune::generate {
namespace {

std::vector<float> random_logits(int count, float deviation) {
  std::vector<float> logits(count);
  for (int i = 0; i < count; ++i) logits[i] = deviation * RandomStream(7).normal(i);
  return logits;
}

// So many draws from one row of logits.
std::vector<SampledToken> sample(const std::vector<float>& logits, const GenerationSettings& settings, int count = 1,
                                 bool may_end = true, float soft_cap = 0) {
  Device device(make_cpu_backend(1), DType::kFp32);
  const parallel::Mesh mesh(test_world(), {}, device, parallel::Collectives::kMpi);
  std::vector<Draw> draws(count);
  for (int i = 0; i < count; ++i) draws[i] = {RandomStream(1).bits(i), may_end};
  const Tensor repeated{view_of(logits).data, DType::kFp32, count, std::ssize(logits), 0};
  return Sampler(device, mesh.tensor, repeated.cols, {0, repeated.cols}, soft_cap, settings).sample(repeated, draws);
}

// By sorting, for logits with no ties.
std::vector<double> probabilities(const std::vector<float>& logits, const SamplingSettings& settings) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
  if (settings.top_k > 0) order.resize(std::min(settings.top_k, std::ssize(order)));
  const auto weight = [&](int token) { return std::exp((logits[token] - logits[order[0]]) / settings.temperature); };
  double total = 0;
  for (const int token : order) total += weight(token);
  std::vector<double> result(logits.size());
  double kept = 0;
  for (const int token : order) {
    if (kept < settings.top_p * total) kept += result[token] = weight(token);
  }
  for (double& value : result) value /= kept;
  return result;
}

// Pearson's statistic as a standard normal deviate, by the Wilson-Hilferty transform. Rare tokens share a cell.
double misfit(const std::vector<SampledToken>& drawn, const std::vector<double>& expected) {
  std::vector<double> seen(expected.size());
  for (const SampledToken& one : drawn) seen.at(one.token) += 1;
  double statistic = 0;
  double freedom = -1;
  double cell_seen = 0;
  double cell_expected = 0;
  for (size_t token = 0; token < expected.size(); ++token) {
    if (expected[token] == 0 && seen[token] > 0) return INFINITY;
    cell_seen += seen[token];
    cell_expected += expected[token] * static_cast<double>(drawn.size());
    if (cell_expected < 10) continue;
    statistic += std::pow(cell_seen - cell_expected, 2) / cell_expected;
    freedom += 1;
    cell_seen = cell_expected = 0;
  }
  const double variance = 2 / (9 * freedom);
  return (std::cbrt(statistic / freedom) - 1 + variance) / std::sqrt(variance);
}

std::vector<int32_t> distinct_tokens(const std::vector<SampledToken>& drawn) {
  std::vector<int32_t> tokens(drawn.size());
  std::ranges::transform(drawn, tokens.begin(), &SampledToken::token);
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

TEST(Sampler, DrawsFollowTheFilteredDistributionAndNotANearOne) {
  const std::vector<float> logits = random_logits(601, 2);
  for (const SamplingSettings& settings : {SamplingSettings{},
                                           {.temperature = 0.7},
                                           {.temperature = 3},
                                           {.top_k = 20},
                                           {.top_p = 0.8},
                                           {.temperature = 1.5, .top_k = 50, .top_p = 0.7}}) {
    const std::vector<SampledToken> drawn = sample(logits, {settings}, 30000);
    EXPECT_LT(std::abs(misfit(drawn, probabilities(logits, settings))), 3.3);  // A chance of one in a thousand.
    SamplingSettings warmer = settings;
    warmer.temperature *= 1.15;
    EXPECT_GT(misfit(drawn, probabilities(logits, warmer)), 3.3);
  }
}

TEST(Sampler, TheFiltersKeepExactlyTheTokensThatSortingKeeps) {
  const std::vector<float> logits = random_logits(3001, 0.05F);  // So flat that each kept token is soon drawn.
  for (const SamplingSettings& settings : {SamplingSettings{.top_k = 1},
                                           {.top_k = 37},
                                           {.top_p = 1e-9},
                                           {.top_p = 0.02},
                                           {.top_k = 90, .top_p = 0.5},
                                           {.temperature = 1e6, .top_k = 9}}) {
    const std::vector<double> expected = probabilities(logits, settings);
    std::vector<int32_t> kept;
    for (int32_t token = 0; token < std::ssize(logits); ++token) {
      if (expected[token] > 0) kept.push_back(token);
    }
    EXPECT_EQ(distinct_tokens(sample(logits, {settings}, 1000)), kept);
  }
}

TEST(Sampler, AFilterKeepsTokensThatTieAndMayKeepAll) {
  EXPECT_THAT(distinct_tokens(sample({0, 1, -1, 0, 0}, {{.top_k = 2}}, 200)), testing::ElementsAre(0, 1, 3, 4));
  EXPECT_THAT(distinct_tokens(sample({0, 1, -1}, {{.top_k = 99}}, 200)), testing::ElementsAre(0, 1, 2));
}

TEST(Sampler, GreedyTakesTheLowestOfTheLikeliest) {
  std::vector<float> logits(700, -1);
  logits[21] = logits[22] = logits[600] = 3;
  EXPECT_THAT(distinct_tokens(sample(logits, {{.greedy = true}}, 20)), testing::ElementsAre(21));
}

TEST(Sampler, EndTokensAreBarredBeforeTheFilter) {
  const std::vector<float> logits{90, 1, 80, 1.5F, 0};
  const GenerationSettings settings{.sampling = {.top_k = 2}, .min_new_tokens = 1, .end_tokens = {0, 2}};
  EXPECT_THAT(distinct_tokens(sample(logits, settings, 100, false)), testing::ElementsAre(1, 3));
  EXPECT_EQ(sample(logits, settings, 1, true)[0].token, 0);
  EXPECT_THROW(sample({1}, {.min_new_tokens = 1, .end_tokens = {0}}, 1, false), InputError);
}

TEST(Sampler, TheLogProbabilityKnowsTheCapAndTheTemperatureButNoFilter) {
  const std::vector<float> logits = random_logits(50, 4);
  std::vector<float> capped = logits;
  for (float& logit : capped) logit = 3 * std::tanh(logit / 3);
  const std::vector<double> expected = probabilities(capped, {.temperature = 0.7});
  const GenerationSettings settings{.sampling = {0.7, 5, 0.9}, .min_new_tokens = 1, .end_tokens = {0, 1, 2}};
  for (const SampledToken& drawn : sample(logits, settings, 20, false, 3)) {
    EXPECT_NEAR(drawn.logprob, std::log(expected[drawn.token]), 1e-5);
  }
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const SamplingSettings& settings : {SamplingSettings{}, {.top_k = 2}, {.greedy = true}}) {
      EXPECT_THAT([&] { sample({1, bad, 2}, {settings}, 1, true, 30); },
                  testing::ThrowsMessage<Error>(testing::HasSubstr("logits are not finite")));
    }
  }
}

}  // namespace
}  // namespace preftune::generate
