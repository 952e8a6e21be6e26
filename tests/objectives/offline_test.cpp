#include <array>
#include <functional>
#include <numbers>

#include "objectives/harness.h"

namespace preftune::objectives {
namespace {

using testing::Contains;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Key;
using testing::Not;
using testing::Optional;
using testing::Pointwise;

double sig(double x) { return 1 / (1 + std::exp(-x)); }
double log_sig(double x) { return std::log(sig(x)); }

ObjectiveSettings settings_of(const std::string& name, std::string_view loss_type = "") {
  return {.name = name,
          .beta = 0.7,
          .label_smoothing = 0.2,
          .losses = {{std::string(loss_type)}},
          .discopop_tau = 0.3,
          .cpo_alpha = 0.6,
          .simpo_gamma = 0.4,
          .undesirable_weight = 1.5,
          .center_rewards_coefficient = 0.25};
}

class OfflineTest : public testing::Test {
 protected:
  OfflineTest() {
    for (size_t i = 0; i < unpaired_.size(); ++i) {
      unpaired_[i].desirable = i != 1;
      unpaired_[i].mismatched = &mismatched_[i];
    }
    pairs_[1].margin = 0.5;
    for (data::Example& row : rankings_) row.ranked = true;
    completions_[0].completions[0].loss_mask = {true, false, false, true};
  }

  // Every loss of every offline objective, on each kind of row that it takes.
  void for_each_loss(const std::function<void(Objective&, const data::Batch&)>& check) {
    const auto visit = [&](const ObjectiveSettings& settings, std::vector<data::Example>& rows) {
      SCOPED_TRACE(settings.name + " " + settings.losses[0].type);
      check(*make_objective(settings), data::batch_of(rows));
    };
    for (const std::string name : {"dpo", "cpo", "kto"}) {
      for (const LossType& type : objective_kind(name).loss_types) {
        visit(settings_of(name, type.name), name == "kto" ? unpaired_ : pairs_);
      }
    }
    visit(settings_of("orpo"), pairs_);
    visit(settings_of("reward"), pairs_);
    visit(settings_of("reward"), rankings_);
    visit(settings_of("sft"), completions_);
    ObjectiveSettings settings = settings_of("dpo");
    settings.losses = {{"aot", 0.5}, {"aot_unpaired", 2}, {"sft", 0.3}};
    visit(settings, pairs_);
  }

  static Outcome outcome(const ObjectiveSettings& settings, std::vector<data::Example>& rows, const Scores& scores) {
    return run(*make_objective(settings), data::batch_of(rows), scores);
  }

  double loss_on_pairs(const ObjectiveSettings& settings) {
    return outcome(settings, pairs_, pair_scores_).metrics.at("loss");
  }

  std::vector<data::Example> pairs_{
      example_of(data::Tokens(3), {data::Tokens(2), data::Tokens(4)}, 1, {-2, -4}),
      example_of(data::Tokens(1), {data::Tokens(3), data::Tokens(1)}, 2, {-3, -1}),
      example_of(data::Tokens(2), {data::Tokens(1), data::Tokens(2)}, 3, {-1.5625, -1.25})};
  // Their sums are -1 and -6, -4.5 and -0.25, -2 and -3.
  Scores pair_scores_{{-0.5, -0.5, -1.5, -1.5, -1.5, -1.5, -1.5, -1.5, -1.5, -0.25, -2, -1.5, -1.5}};
  std::vector<data::Example> rankings_{
      example_of(data::Tokens(2), {data::Tokens(2), data::Tokens(1), data::Tokens(3), data::Tokens(1)}, 1),
      example_of(data::Tokens(1), {data::Tokens(1), data::Tokens(2)}, 2)};
  std::vector<data::Example> unpaired_{example_of(data::Tokens(3), {data::Tokens(2)}, 1, {-2}),
                                       example_of(data::Tokens(1), {data::Tokens(1)}, 2, {-3}),
                                       example_of(data::Tokens(2), {data::Tokens(1)}, 3, {-0.5})};
  std::vector<data::Example> mismatched_{{.completions = {{.reference_logprob = -5, .policy_logprob = -3}}},
                                         {.completions = {{.reference_logprob = -4, .policy_logprob = -4.5}}},
                                         {.completions = {{.reference_logprob = -1, .policy_logprob = -1}}}};
  std::vector<data::Example> completions_{example_of(data::Tokens(3), {data::Tokens(4)}, 1),
                                          example_of(data::Tokens(1), {data::Tokens(2)}, 2)};
};

TEST_F(OfflineTest, GradientsMatchFiniteDifferences) { for_each_loss(expect_gradients_match_differences); }

TEST_F(OfflineTest, CertainAndImpossibleAnswersStayFinite) { for_each_loss(expect_extremes_stay_finite); }

TEST_F(OfflineTest, NotANumberReachesTheLoss) {
  for_each_loss([](Objective& objective, const data::Batch& batch) {
    Scores scores = varied_scores(objective, batch);
    (scores.logprobs.empty() ? scores.scalars : scores.logprobs)[0] = NAN;
    EXPECT_TRUE(std::isnan(run(objective, batch, scores).metrics.at("loss")));
  });
}

TEST_F(OfflineTest, TheOrderOfTheRowsChangesNothing) {
  for_each_loss([](Objective& objective, data::Batch batch) {
    Scores scores = varied_scores(objective, batch);
    Outcome expected = run(objective, batch, scores);
    const int64_t first_row = std::ssize(data::PackedBatch({batch[0]}, objective.outputs().scored).targets().labels);
    std::ranges::rotate(batch, batch.begin() + 1);
    for (auto* values :
         {&scores.logprobs, &scores.scalars, &expected.gradients.logprobs, &expected.gradients.scalars}) {
      if (!values->empty()) std::ranges::rotate(*values, values->begin() + first_row);
    }
    const Outcome rotated = run(objective, batch, scores);
    expect_metrics(rotated.metrics, expected.metrics);
    EXPECT_EQ(rotated.gradients.logprobs, expected.gradients.logprobs);
    EXPECT_EQ(rotated.gradients.scalars, expected.gradients.scalars);
  });
}

TEST_F(OfflineTest, DpoLossesFollowTheirFormulas) {
  const double beta = 0.7;
  const double e = 0.2;
  const auto smoothed = [&](double v) { return -(1 - e) * log_sig(v) - e * log_sig(-v); };
  std::map<std::string_view, double> sums;
  for (const auto& [hc, hr, nc, nr] : {std::array{1.0, -2.0, 2.0, 4.0}, {-1.5, 0.75, 3, 1}, {-0.4375, -1.75, 1, 2}}) {
    const double a = beta * hc;
    const double b = beta * hr;
    const double u = a - b;
    const double q = sig(u);
    sums["sigmoid"] += smoothed(u);
    sums["sigmoid_norm"] += -log_sig(a / nc - b / nr);
    sums["hinge"] += std::max(0.0, 1 - u);
    sums["ipo"] += std::pow(hc / nc - hr / nr - 1 / (2 * beta), 2);
    sums["robust"] += (-(1 - e) * log_sig(u) + e * log_sig(-u)) / (1 - 2 * e);
    sums["apo_zero"] += 1 - sig(a) + sig(b);
    sums["apo_down"] += sig(a) + 1 - q;
    sums["sppo_hard"] += std::pow(hc - 1 / (2 * beta), 2) + std::pow(hr + 1 / (2 * beta), 2);
    sums["nca_pair"] += -log_sig(a) - log_sig(-a) / 2 - log_sig(-b) / 2;
    sums["bco_pair"] += -log_sig(a) - log_sig(-b);
    sums["exo_pair"] += q * std::log(q / (1 - e)) + (1 - q) * std::log((1 - q) / e);
    sums["discopop"] += -(1 - sig(u / 0.3)) * log_sig(u) + sig(u / 0.3) * std::exp(-u);
  }
  sums["sft"] = 3 * (1 + 4.5 + 2) / 6;
  sums["aot"] = smoothed(beta * (-4.25 + 2)) + smoothed(beta * (1 + 0.3125)) + smoothed(beta * (5 - 2));
  sums["aot_unpaired"] = smoothed(beta * (-1.5 + 2)) + smoothed(beta * (-0.4375 + 1.75)) + smoothed(beta * (1 - 0.75));

  EXPECT_EQ(sums.size(), dpo_loss_types().size());
  for (const auto& [type, sum] : sums) EXPECT_NEAR(loss_on_pairs(settings_of("dpo", type)), sum / 3, 1e-9) << type;
  ObjectiveSettings mixed = settings_of("dpo");
  mixed.losses = {{"hinge", 0.5}, {"sft", 2}};
  EXPECT_NEAR(loss_on_pairs(mixed), (0.5 * sums["hinge"] + 2 * sums["sft"]) / 3, 1e-9);
}

TEST_F(OfflineTest, ALossTypeDeclaresExactlyTheKeysThatItReads) {
  for (const std::string name : {"dpo", "cpo"}) {
    for (const LossType& type : objective_kind(name).loss_types) {
      for (const auto& [key, member] : {std::pair{"label_smoothing", &ObjectiveSettings::label_smoothing},
                                        {"discopop_tau", &ObjectiveSettings::discopop_tau},
                                        {"simpo_gamma", &ObjectiveSettings::simpo_gamma}}) {
        ObjectiveSettings settings = settings_of(name, type.name);
        const double before = loss_on_pairs(settings);
        settings.*member /= 2;
        EXPECT_EQ(loss_on_pairs(settings) != before, type.reads.find(key) != std::string_view::npos)
            << type.name << " " << key;
      }
    }
  }
}

TEST_F(OfflineTest, DpoStartsAtLogTwoWithNoRewards) {
  pairs_.pop_back();
  for (const char* type : {"sigmoid", "aot", "aot_unpaired"}) {
    const Metrics metrics = outcome(settings_of("dpo", type), pairs_, {std::vector<float>(10, -1)}).metrics;
    EXPECT_DOUBLE_EQ(metrics.at("loss"), std::numbers::ln2);
    EXPECT_EQ(metrics.at("rewards/chosen"), 0);
    EXPECT_EQ(metrics.at("rewards/accuracies"), 0);
  }
}

TEST_F(OfflineTest, OnlySortedLossesAndKtoNeedAPreview) {
  const auto pre_pass_rows = [](const char* name, const char* type, std::vector<data::Example>& rows) {
    return make_objective(settings_of(name, type))->pre_pass_rows(data::batch_of(rows));
  };
  EXPECT_EQ(pre_pass_rows("dpo", "sigmoid", pairs_), data::Batch{});
  EXPECT_EQ(pre_pass_rows("dpo", "aot", pairs_), data::batch_of(pairs_));
  EXPECT_EQ(pre_pass_rows("kto", "kto", unpaired_), data::batch_of(mismatched_));
  EXPECT_EQ(pre_pass_rows("kto", "apo_zero_unpaired", unpaired_), data::Batch{});
}

TEST_F(OfflineTest, RoundingDoesNotDecideATieOfASortedLoss) {
  std::vector<data::Example> rows{example_of(data::Tokens(1), {data::Tokens(1), data::Tokens(1)}, 1, {-100, -101}),
                                  example_of(data::Tokens(1), {data::Tokens(1), data::Tokens(1)}, 2, {-100, -104})};
  for (const char* type : {"aot", "aot_unpaired"}) {
    const auto gradients = [&](float noise) {
      return outcome(settings_of("dpo", type), rows, {{-99 + noise, -102, -99, -102}}).gradients.logprobs;
    };
    EXPECT_THAT(gradients(3e-5F), Pointwise(FloatNear(1e-5F), gradients(-3e-5F))) << type;
    EXPECT_THAT(gradients(0.01F), Not(Pointwise(FloatNear(0.05F), gradients(-0.01F)))) << type;
  }
}

TEST_F(OfflineTest, CpoLossesFollowTheirFormulas) {
  const auto smoothed = [](double v) { return -0.8 * log_sig(v) - 0.2 * log_sig(-v); };
  std::map<std::string_view, double> sums;
  for (const auto& [whole, per_token] : {std::array{5.0, 1.0}, {-4.25, -1.25}, {1, -0.5}}) {
    sums["sigmoid"] += smoothed(0.7 * whole);
    sums["hinge"] += std::max(0.0, 1 - 0.7 * whole);
    sums["ipo"] += std::pow(per_token - 1 / 1.4, 2);
    sums["simpo"] += smoothed(0.7 * per_token - 0.4);
  }
  EXPECT_EQ(sums.size(), cpo_loss_types().size());
  for (const auto& [type, sum] : sums) {
    expect_metrics(outcome(settings_of("cpo", type), pairs_, pair_scores_).metrics,
                   {{"loss", sum / 3 + 0.6 * 1.25}, {"nll_loss", 1.25}});
  }
  ObjectiveSettings simpo = settings_of("cpo", "simpo");
  simpo.cpo_alpha = 0;
  expect_metrics(outcome(simpo, pairs_, pair_scores_).metrics, {{"loss", sums["simpo"] / 3},
                                                                {"nll_loss", 0},
                                                                {"logps/chosen", -4.0 / 3},
                                                                {"rewards/rejected", 0.7 * -3.25 / 3},
                                                                {"rewards/accuracies", 1.0 / 3}});
}

TEST_F(OfflineTest, KtoMeasuresGainsFromTheMismatchedRows) {
  const Scores scores{{-0.5, -0.5, -1, -2}};  // The gains are 1, 2 and -1.5.
  const auto expected = [](double kl) {
    return Metrics{{"loss", (sig(0.7 * (kl - 1)) + 1.5 * sig(0.7 * (2 - kl)) + sig(0.7 * (kl + 1.5))) / 3},
                   {"kl", kl},
                   {"logps/chosen", -1.5},
                   {"logps/rejected", -1},
                   {"rewards/chosen", 0.7 * -0.25},
                   {"rewards/rejected", 0.7 * 2},
                   {"rewards/margins", 0.7 * -2.25}};
  };
  expect_metrics(outcome(settings_of("kto", "kto"), unpaired_, scores).metrics, expected(0.5));
  expect_metrics(outcome(settings_of("kto", "apo_zero_unpaired"), unpaired_, scores).metrics, expected(0));
  mismatched_[0].completions[0].policy_logprob = -9;
  expect_metrics(outcome(settings_of("kto", "kto"), unpaired_, scores).metrics, expected(0));
}

TEST_F(OfflineTest, KtoLeavesOutTheMetricsOfAMissingClass) {
  for (const bool desirable : {true, false}) {
    for (data::Example& row : unpaired_) row.desirable = desirable;
    const Outcome result = outcome(settings_of("kto", "kto"), unpaired_, {{-1, -1, -1, -1}});
    expect_finite(result);
    EXPECT_EQ(result.metrics.contains("rewards/chosen"), desirable);
    EXPECT_EQ(result.metrics.contains("logps/rejected"), !desirable);
    EXPECT_THAT(result.metrics, Not(Contains(Key("rewards/margins"))));
  }
}

TEST(KtoBalance, WarnsUnlessTheWeightsOffsetTheCounts) {
  EXPECT_EQ(kto_balance_warning({}, 50, 50), std::nullopt);
  EXPECT_EQ(kto_balance_warning({}, 60, 50), std::nullopt);
  EXPECT_THAT(kto_balance_warning({}, 10, 30),
              Optional(HasSubstr("desirable_weight between 3 and 4, or undesirable_weight between 0.25 and 0.333")));
  EXPECT_EQ(kto_balance_warning({.desirable_weight = 3}, 10, 30), std::nullopt);
  EXPECT_EQ(kto_balance_warning({.undesirable_weight = 0.333}, 10, 30), std::nullopt);
  EXPECT_NE(kto_balance_warning({.desirable_weight = 5}, 10, 30), std::nullopt);
  EXPECT_THAT(kto_balance_warning({}, 10, 0), Optional(HasSubstr("no row is undesirable")));
}

TEST_F(OfflineTest, SftAveragesOverItsTargetsAlone) {
  expect_metrics(outcome(settings_of("sft"), completions_, {{-1, -0.25, -2, -0.75}}).metrics,
                 {{"loss", 1}, {"mean_token_accuracy", 0.25}, {"entropy", 2}});
}

TEST_F(OfflineTest, ARewardPairHasAMarginAndCentring) {
  const double ordering = -log_sig(3) - log_sig(-1 - 0.5) - log_sig(0);
  expect_metrics(outcome(settings_of("reward"), pairs_, {{}, {4, 1, 2, 3, 0.5, 0.5}}).metrics,
                 {{"loss", (ordering + 0.25 * (25 + 25 + 1)) / 3},
                  {"accuracy", 1.0 / 3},
                  {"kendalltau", -1.0 / 3},
                  {"margin", 2.0 / 3},
                  {"min_reward", 0.5},
                  {"mean_reward", 11.0 / 6},
                  {"max_reward", 4}});
}

TEST_F(OfflineTest, OnlyRankingsHaveAnL2TermByDefault) {
  const Scores scores{{}, {4, 1, 2, 3, 0.5, 0.5}};
  const auto loss = [&](std::vector<data::Example>& rows, std::optional<double> l2) {
    return outcome({.name = "reward", .score_l2_reg = l2}, rows, scores).metrics.at("loss");
  };
  EXPECT_EQ(loss(rankings_, std::nullopt), loss(rankings_, 0.001));
  EXPECT_EQ(loss(pairs_, std::nullopt), loss(pairs_, 0));
  EXPECT_NEAR(loss(pairs_, 1) - loss(pairs_, 0), 30.5 / 6, 1e-9);
}

}  // namespace
}  // namespace preftune::objectives
