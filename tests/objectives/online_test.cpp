#include <functional>

#include "objectives/harness.h"

namespace preftune::objectives {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

ObjectiveSettings online_settings(const std::string& name, std::string_view loss_type = "dapo") {
  return {.name = name,
          .beta = 0.3,
          .losses = {{std::string(loss_type)}},
          .temperature = 0.5,
          .max_completion_length = 4,
          .ppo = {.kl_coef = 0.1, .gamma = 0.9, .lam = 0.8, .cliprange = 0.2, .cliprange_value = 0.3, .vf_coef = 0.5},
          .grpo = {.epsilon = 0.2, .epsilon_high = 0.3, .sapo_temperature_pos = 1, .sapo_temperature_neg = 2}};
}

// An answer of four tokens is cut. Each token is 0.25 likelier, in logarithms, than under the reference.
data::Example group_of(std::initializer_list<std::pair<size_t, double>> lengths_and_rewards) {
  data::Example row{data::Tokens(2)};
  for (const auto& [length, reward] : lengths_and_rewards) {
    row.completions.push_back({.tokens = data::Tokens(length),
                               .rollout = data::Rollout{.ended = length < 4,
                                                        .reward = reward,
                                                        .old_logprobs = std::vector<float>(length, -0.75),
                                                        .reference_logprobs = std::vector<float>(length, -1),
                                                        .old_values = std::vector<float>(length, 0.125)}});
  }
  return row;
}

class OnlineTest : public testing::Test {
 protected:
  // Each on a rollout whose advantages it has computed.
  void for_each_loss(const std::function<void(Objective&, const data::Batch&)>& check, std::string_view except = "") {
    const auto visit = [&](const ObjectiveSettings& settings) {
      SCOPED_TRACE(settings.name + " " + settings.losses[0].type);
      const auto objective = make_online(settings);
      objective->compute_advantages(data::batch_of(rows_));
      check(*objective, data::batch_of(rows_));
    };
    visit(online_settings("ppo"));
    ObjectiveSettings rloo = online_settings("rloo");
    visit(rloo);
    rloo.rloo.normalize_advantages = true;
    rloo.grpo.mask_truncated_completions = true;
    visit(rloo);
    for (const LossType& type : grpo_loss_types()) {
      if (type.name == except) continue;
      ObjectiveSettings settings = online_settings("grpo", type.name);
      visit(settings);
      settings.grpo.sequence_level = true;
      settings.grpo.mask_truncated_completions = true;
      settings.grpo.delta = 1.4;
      visit(settings);
    }
  }

  std::vector<data::Example> rows_{group_of({{4, 1}, {2, -1}, {3, 0.5}}), group_of({{1, 2}, {3, 0}, {2, 0.5}})};
};

TEST_F(OnlineTest, GradientsMatchFiniteDifferences) {
  for_each_loss(expect_gradients_match_differences, "cispo");
  // cispo holds its weight constant, which differences can confirm only where the cap does so too.
  const auto cispo = make_online(online_settings("grpo", "cispo"));
  cispo->compute_advantages(data::batch_of(rows_));
  expect_gradients_match_differences(*cispo, data::batch_of(rows_));
}

TEST_F(OnlineTest, TheCorrectedKlHasTheGradientOfItsValue) {
  for (const bool sequence_level : {false, true}) {
    ObjectiveSettings settings = online_settings("grpo");
    settings.grpo.use_bias_correction_kl = true;
    settings.grpo.sequence_level = sequence_level;
    const auto objective = make_online(settings);
    objective->compute_advantages(data::batch_of(rows_));
    expect_gradients_match_differences(*objective, data::batch_of(rows_));
    Scores scores = varied_scores(*objective, data::batch_of(rows_));
    std::ranges::fill(scores.logprobs, -1.25F);
    expect_metrics(run(*objective, data::batch_of(rows_), scores).metrics,
                   {{"kl", (std::exp(0.25) - 1.25) * std::exp(-0.5)}});
  }
}

TEST_F(OnlineTest, ExtremeScoresStayFinite) {
  for_each_loss(expect_extremes_stay_finite);
  rows_[0].completions[1].rollout->old_logprobs[0] = -1e5;
  for_each_loss(expect_extremes_stay_finite);
}

TEST_F(OnlineTest, SamplesMayBeDividedAmongRowsInAnyWay) {
  for_each_loss([](Objective& objective, const data::Batch& batch) {
    std::vector<data::Example> single;
    for (const data::Example* row : batch) {
      for (const data::Completion& completion : row->completions) single.push_back({row->prompt, {completion}});
    }
    const Scores scores = varied_scores(objective, batch);
    const Outcome whole = run(objective, batch, scores);
    const Outcome divided = run(objective, data::batch_of(single), scores);
    expect_metrics(divided.metrics, whole.metrics);
    EXPECT_EQ(divided.gradients.logprobs, whole.gradients.logprobs);
    EXPECT_EQ(divided.gradients.scalars, whole.gradients.scalars);
  });
}

TEST_F(OnlineTest, BothReportRewardsLengthsAndEntropy) {
  for (const std::string name : {"ppo", "grpo"}) {
    const auto objective = make_online(online_settings(name));
    EXPECT_EQ(objective->outputs().temperature, 0.5);
    EXPECT_EQ(objective->outputs().scalars, name == "ppo");
    expect_metrics(objective->compute_advantages(data::batch_of(rows_)),
                   {{"reward", 0.5}, {"completions/mean_length", 2.5}, {"completions/clipped_ratio", 1.0 / 6}});
    Scores scores = varied_scores(*objective, data::batch_of(rows_));
    std::ranges::fill(scores.logprobs, -1.25F);
    const Metrics metrics = run(*objective, data::batch_of(rows_), scores).metrics;
    expect_metrics(metrics, {{"entropy", 2.5}});
    const Metrics of_step{{"objective/kl", 3}, {"kl", 2}, {"completions/mean_length", 1.5}};
    EXPECT_THAT(objective->kl_penalty(of_step).value(), testing::FieldsAre(3, name == "ppo" ? "kl_coef" : "beta"));
    if (name == "ppo") expect_metrics(metrics, {{"policy/approxkl_avg", 0.125}, {"val/ratio", std::exp(-0.5)}});
  }
}

TEST_F(OnlineTest, GrposFirstUseNeedsNoOldLogprobsAndWithoutBetaNoReference) {
  ObjectiveSettings settings = online_settings("grpo");
  settings.beta = 0;
  const auto grpo = make_online(settings);
  EXPECT_FALSE(grpo->needs_reference());
  grpo->compute_advantages(data::batch_of(rows_));
  const Scores scores{std::vector<float>(15, -0.75)};
  const Outcome expected = run(*grpo, data::batch_of(rows_), scores);
  for (data::Example& row : rows_) {
    for (data::Completion& one : row.completions) one.rollout->old_logprobs = one.rollout->reference_logprobs = {};
  }
  const Outcome first = run(*grpo, data::batch_of(rows_), scores);
  EXPECT_EQ(first.metrics, expected.metrics);
  EXPECT_EQ(first.gradients.logprobs, expected.gradients.logprobs);
  EXPECT_LT(first.gradients.logprobs[0], 0);
}

TEST_F(OnlineTest, EqualRewardsGiveNoAdvantageEvenIfAllAnswersAreMasked) {
  rows_ = {group_of({{4, 0.1}, {4, 0.1}, {4, 0.1}}), group_of({{4, 7}})};
  ObjectiveSettings settings = online_settings("grpo");
  settings.grpo.mask_truncated_completions = true;
  const auto grpo = make_online(settings);
  expect_metrics(grpo->compute_advantages(data::batch_of(rows_)),
                 {{"frac_reward_zero_std", 1}, {"completions/clipped_ratio", 1}});
  for (const data::Example& row : rows_) {
    for (const data::Completion& one : row.completions) EXPECT_THAT(one.rollout->advantages, ElementsAre(0, 0, 0, 0));
  }
  const Outcome outcome = run(*grpo, data::batch_of(rows_), varied_scores(*grpo, data::batch_of(rows_)));
  EXPECT_THAT(outcome.metrics, Each(testing::Pair(testing::_, 0)));
  EXPECT_THAT(outcome.gradients.logprobs, Each(0));
}

TEST_F(OnlineTest, PpoWhitensARolloutOfOneTokenOrOneAnswer) {
  ObjectiveSettings settings = online_settings("ppo");
  settings.ppo.whiten_rewards = true;
  const auto ppo = make_online(settings);
  rows_ = {group_of({{1, 3}})};
  expect_finite({ppo->compute_advantages(data::batch_of(rows_))});
  EXPECT_THAT(rows_[0].completions[0].rollout->advantages, ElementsAre(0));
  EXPECT_FLOAT_EQ(rows_[0].completions[0].rollout->returns[0], 3 - 0.1 * 0.25);
  rows_ = {group_of({{2, 3}})};
  ppo->compute_advantages(data::batch_of(rows_));
  EXPECT_THAT(rows_[0].completions[0].rollout->advantages,
              Pointwise(FloatNear(1e-5F), {std::sqrt(0.5F), -std::sqrt(0.5F)}));
}

TEST_F(OnlineTest, TheAdaptiveCoefficientSeeksItsTargetAndSurvivesACheckpoint) {
  const auto after_a_rollout = [&](std::optional<AdaptiveKl> adaptive) {
    ObjectiveSettings settings = online_settings("ppo");
    settings.ppo.adaptive_kl = adaptive;
    const auto first = make_online(settings);
    expect_metrics(first->compute_advantages(data::batch_of(rows_)),
                   {{"objective/kl", 0.625}, {"objective/kl_coef", 0.1}});
    const auto resumed = make_online(settings);
    resumed->restore(first->state());
    const Metrics metrics = resumed->compute_advantages(data::batch_of(rows_));
    EXPECT_EQ(metrics, first->compute_advantages(data::batch_of(rows_)));
    return -metrics.at("objective/non_score_reward") / 0.625;
  };
  EXPECT_NEAR(after_a_rollout(std::nullopt), 0.1, 1e-12);
  EXPECT_NEAR(after_a_rollout({{6, 12}}), 0.09, 1e-12);
  EXPECT_NEAR(after_a_rollout({{0.1, 12}}), 0.11, 1e-12);
  EXPECT_NEAR(after_a_rollout({{0.625 / 1.1, 12}}), 0.105, 1e-12);
  EXPECT_GT(after_a_rollout({{6, 1}}), 0);
}

}  // namespace
}  // namespace preftune::objectives
