// The cases of tests/conformance/rl.
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "objectives/harness.h"

namespace preftune::objectives {
namespace {

using Json = nlohmann::json;

Json cases_in(const std::string& name, size_t count) {
  Json cases = Json::parse(read_file(PREFTUNE_SOURCE_DIR "/tests/conformance/rl/" + name)).at("cases");
  EXPECT_EQ(cases.size(), count);
  return cases;
}

std::vector<float> joined(const Json& lists) {
  std::vector<float> values;
  for (const Json& list : lists) {
    for (const float value : list) values.push_back(value);
  }
  return values;
}

std::vector<float> joined(const std::vector<data::Example>& rows, std::vector<float> data::Rollout::* list) {
  std::vector<float> values;
  for (const data::Example& row : rows) {
    for (const data::Completion& one : row.completions)
      std::ranges::copy(one.rollout.value().*list, std::back_inserter(values));
  }
  return values;
}

void expect_close(const std::vector<float>& actual, const std::vector<float>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i)
    EXPECT_NEAR(actual[i], expected[i], 1e-6 + 1e-5 * std::abs(expected[i])) << i;
}

void expect_loss_and_metrics(const Metrics& actual, const Json& expected) {
  Metrics metrics = expected.at("metrics");
  metrics["loss"] = expected.at("loss");
  expect_metrics(actual, metrics);
}

std::vector<data::Example> rollout_of(const Json& inputs, const char* rewards, size_t group) {
  std::vector<data::Example> rows;
  for (size_t i = 0; i < inputs.at(rewards).size(); ++i) {
    if (i % group == 0) rows.push_back({data::Tokens(2)});
    rows.back().completions.push_back({data::Tokens(inputs.at("logps").at(i).size())});
    rows.back().completions.back().rollout =
        data::Rollout{.ended = inputs.at("has_eos").at(i),
                      .reward = inputs.at(rewards).at(i),
                      .old_logprobs = inputs.at("old_logps").at(i),
                      .reference_logprobs = inputs.at("ref_logps").at(i),
                      .old_values = inputs.contains("old_values") ? inputs.at("old_values").at(i) : Json::array()};
  }
  return rows;
}

Outcome advantages_and_run(const ObjectiveSettings& settings, std::vector<data::Example>& rows, const Scores& scores) {
  const auto objective = make_online(settings);
  Metrics of_rollout = objective->compute_advantages(data::batch_of(rows));
  Outcome outcome = run(*objective, data::batch_of(rows), scores);
  outcome.metrics.merge(of_rollout);
  EXPECT_THAT(of_rollout, testing::IsEmpty()) << "a rollout's metrics and a step's must have different names";
  return outcome;
}

std::optional<double> number_or_null(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

TEST(Vectors, Ppo) {
  for (const Json& test : cases_in("ppo.json", 4)) {
    SCOPED_TRACE(test.at("name").dump());
    const Json& given = test.at("settings");
    const Json& inputs = test.at("inputs");
    const Json& expected = test.at("expected");
    const PpoSettings ppo{.kl_coef = given.at("kl_coef"),
                          .k3_estimator = given.at("kl_estimator") == "k3",
                          .missing_eos_penalty = number_or_null(given.at("missing_eos_penalty")).value_or(0),
                          .whiten_rewards = given.at("whiten_rewards"),
                          .gamma = given.at("gamma"),
                          .lam = given.at("lam"),
                          .cliprange = given.at("cliprange"),
                          .cliprange_value = given.at("cliprange_value"),
                          .vf_coef = given.at("vf_coef")};
    std::vector<data::Example> rows = rollout_of(inputs, "scores", 1);
    const Outcome outcome = advantages_and_run({.name = "ppo", .ppo = ppo}, rows,
                                               {joined(inputs.at("logps")), joined(inputs.at("values"))});
    expect_loss_and_metrics(outcome.metrics, expected);
    expect_close(joined(rows, &data::Rollout::returns), joined(expected.at("returns")));
    expect_close(joined(rows, &data::Rollout::advantages), joined(expected.at("advantages")));
    expect_close(outcome.gradients.logprobs, joined(expected.at("grad_logps")));
    expect_close(outcome.gradients.scalars, joined(expected.at("grad_values")));
  }
}

TEST(Vectors, Grpo) {
  const std::map<std::string, RewardScale> scales{
      {"group", RewardScale::kGroup}, {"batch", RewardScale::kBatch}, {"none", RewardScale::kNone}};
  for (const Json& test : cases_in("grpo.json", 13)) {
    SCOPED_TRACE(test.at("name").dump());
    const Json& given = test.at("settings");
    const Json& inputs = test.at("inputs");
    const Json& expected = test.at("expected");
    const ObjectiveSettings settings{.name = "grpo",
                                     .beta = given.at("beta"),
                                     .losses = {{given.at("loss_type").get<std::string>()}},
                                     .max_completion_length = given.at("max_completion_length"),
                                     .grpo = {.epsilon = given.at("epsilon"),
                                              .epsilon_high = given.at("epsilon_high"),
                                              .delta = number_or_null(given.at("delta")),
                                              .scale_rewards = scales.at(given.at("scale_rewards")),
                                              .sequence_level = given.at("importance_sampling_level") == "sequence",
                                              .mask_truncated_completions = given.at("mask_truncated_completions"),
                                              .sapo_temperature_pos = given.at("sapo_temperature_pos"),
                                              .sapo_temperature_neg = given.at("sapo_temperature_neg")}};
    std::vector<data::Example> rows = rollout_of(inputs, "rewards", given.at("num_generations"));
    const Outcome outcome = advantages_and_run(settings, rows, {joined(inputs.at("logps"))});
    expect_loss_and_metrics(outcome.metrics, expected);
    expect_close(outcome.gradients.logprobs, joined(expected.at("grad_logps")));
    std::vector<float> advantages;
    for (size_t i = 0; i < inputs.at("logps").size(); ++i) {
      advantages.insert(advantages.end(), inputs.at("logps").at(i).size(),
                        expected.at("advantages").at(i).get<float>());
    }
    expect_close(joined(rows, &data::Rollout::advantages), advantages);
  }
}

TEST(Vectors, Rankings) {
  for (const Json& test : cases_in("ranked.json", 3)) {
    SCOPED_TRACE(test.at("name").dump());
    const Json& scores = test.at("inputs").at("scores");
    std::vector<data::Example> rows;
    for (const Json& row : scores) {
      rows.push_back({.prompt = data::Tokens(2),
                      .completions = std::vector(row.size(), data::Completion{data::Tokens(3)}),
                      .ranked = true});
    }
    const auto objective =
        make_objective({.name = "reward", .score_l2_reg = number_or_null(test.at("settings").at("score_l2_reg"))});
    const Outcome outcome = run(*objective, data::batch_of(rows), {{}, joined(scores)});
    expect_loss_and_metrics(outcome.metrics, test.at("expected"));
    expect_close(outcome.gradients.scalars, joined(test.at("expected").at("grad_scores")));
  }
}

}  // namespace
}  // namespace preftune::objectives
