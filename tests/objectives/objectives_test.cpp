#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "objectives/catalogue.h"

namespace preftune {
namespace {

class ObjectiveTest : public testing::Test {
 protected:
  Metrics run(const ObjectiveSettings& settings, const std::function<float(size_t)>& logprob) {
    const auto objective = make_objective(settings);
    const Batch batch{&first_, &second_};
    const PackedBatch packed(batch, objective->reading().scored);
    std::vector<float> logprobs(packed.targets().labels.size());
    for (size_t i = 0; i < logprobs.size(); ++i) logprobs[i] = logprob(i);
    gradients_.assign(logprobs.size(), NAN);
    Metrics metrics = objective->prepare(batch);
    const size_t announced = metrics.size();
    for (size_t i = 0; i < batch.size(); ++i) {
      objective->loss(*batch[i], {packed.values_of(i, logprobs)}, {packed.values_of(i, gradients_)}, metrics);
    }
    EXPECT_EQ(metrics.size(), announced) << "a rank with no rows must have the same metrics";
    return metrics;
  }

  void expect_gradients_match_differences(const ObjectiveSettings& settings) {
    // Multiples of a power of two, so that sums in fp32 are exact.
    constexpr float kStep = 1.0F / 1024;
    const auto base = [](size_t i) { return -0.125F * static_cast<float>(1 + i * 5 % 9); };
    run(settings, base);
    const std::vector<float> gradients = gradients_;
    for (size_t moved = 0; moved < gradients.size(); ++moved) {
      const auto loss = [&](float by) {
        return run(settings, [&](size_t i) { return base(i) + (i == moved ? by : 0); })["loss"];
      };
      EXPECT_NEAR(gradients[moved], (loss(kStep) - loss(-kStep)) / (2 * kStep), 1e-5) << moved;
    }
  }

  Row first_{Tokens(3), {Tokens(2), Tokens(4)}, 1, {-2, -4}};
  Row second_{Tokens(1), {Tokens(3), Tokens(1)}, 2, {-3, -1}};
  std::vector<float> gradients_;
};

TEST_F(ObjectiveTest, OrpoGradientsMatchFiniteDifferences) { expect_gradients_match_differences({"orpo", 0.5}); }

TEST_F(ObjectiveTest, DpoGradientsMatchFiniteDifferences) {
  expect_gradients_match_differences({"dpo", 0.7});
  expect_gradients_match_differences({"dpo", 0.7, 0.2});
}

TEST_F(ObjectiveTest, DpoStartsAtLogTwoWithNoRewards) {
  Metrics metrics = run({"dpo", 0.1}, [](size_t) { return -1.0F; });
  EXPECT_DOUBLE_EQ(metrics["loss"], std::numbers::ln2);
  EXPECT_EQ(metrics["rewards/chosen"], 0);
  EXPECT_EQ(metrics["rewards/accuracies"], 0);
}

TEST_F(ObjectiveTest, CertainAndImpossibleAnswersStayFinite) {
  for (const char* name : {"orpo", "dpo"}) {
    for (const float logprob : {0.0F, -1e-9F, 1e-7F, -1e5F}) {
      EXPECT_TRUE(std::isfinite(run({name, 1}, [&](size_t) { return logprob; })["loss"]));
      for (const float gradient : gradients_) EXPECT_TRUE(std::isfinite(gradient)) << name << " " << logprob;
    }
  }
}

}  // namespace
}  // namespace preftune
