#include "cli/objective_options.h"
#include "app/read_settings.h"
#include "cli/command_line.h"
#include "cli/recipe.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace preftune::app {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::Optional;

class ObjectiveOptionsTest : public testing::Test {
 protected:
  cli::Options parse(const std::string& recipe) {
    cli::Options options = cli::CommandLine(cli::kTrain, {folder_.write("recipe.yaml", recipe)}).recipe_and_flags();
    options.refuse_those_of_other_objectives();
    return options;
  }

  // `keys` are the entries of a YAML flow mapping.
  cli::Options parse(const std::string& objective, const std::string& keys) {
    return parse(fmt::format("{{objective: {}, {}}}", objective, keys));
  }

  objectives::ObjectiveSettings read(const std::string& objective, const std::string& keys = "") {
    return cli::objective_settings(parse(objective, keys));
  }

  ScratchFolder folder_;
};

TEST_F(ObjectiveOptionsTest, DefaultsDependOnTheObjective) {
  EXPECT_THAT(read("dpo").losses, ElementsAre(FieldsAre("sigmoid", 1)));
  EXPECT_THAT(read("cpo").losses, ElementsAre(FieldsAre("sigmoid", 1)));
  EXPECT_THAT(read("kto").losses, ElementsAre(FieldsAre("kto", 1)));
  EXPECT_THAT(read("grpo").losses, ElementsAre(FieldsAre("dapo", 1)));
  EXPECT_EQ(read("kto").beta, 0.1);
  EXPECT_EQ(read("grpo").beta, 0);
  EXPECT_EQ(read("ppo").temperature, 0.7);
  EXPECT_EQ(read("grpo").max_completion_length, 512);
  EXPECT_THAT(read("ppo").ppo, FieldsAre(0.05, testing::Eq(std::nullopt), false, 0, false, 1, 0.95, 0.2, 0.2, 0.1));
  EXPECT_THAT(read("grpo").grpo,
              FieldsAre(0.2, 0.2, std::nullopt, objectives::RewardScale::kGroup, false, false, 1, 1.05, true));
}

TEST_F(ObjectiveOptionsTest, EachObjectiveReadsItsWrittenRecipeBack) {
  for (const std::string name : {"orpo", "dpo", "cpo", "kto", "sft", "reward", "ppo", "grpo"}) {
    const std::string text = cli::recipe_text(parse(name, ""));
    const cli::Options again = parse(text);
    EXPECT_EQ(cli::recipe_text(again), text);
    EXPECT_NE(objectives::make_objective(cli::objective_settings(again)), nullptr);
    EXPECT_EQ(again.boolean("disable_dropout"), name != "sft" && name != "grpo") << name;
  }
}

TEST_F(ObjectiveOptionsTest, KeysReachTheirSettings) {
  const objectives::ObjectiveSettings dpo =
      read("dpo", "loss_type: [discopop, sft], loss_weights: [0.8, 2], discopop_tau: 0.3");
  EXPECT_THAT(dpo.losses, ElementsAre(FieldsAre("discopop", 0.8), FieldsAre("sft", 2)));
  EXPECT_EQ(dpo.discopop_tau, 0.3);
  const objectives::ObjectiveSettings cpo =
      read("cpo", "loss_type: simpo, cpo_alpha: 2, simpo_gamma: 3, label_smoothing: 0.1");
  EXPECT_THAT(std::tie(cpo.cpo_alpha, cpo.simpo_gamma, cpo.label_smoothing), FieldsAre(2, 3, 0.1));
  const objectives::ObjectiveSettings kto = read("kto", "desirable_weight: 2, undesirable_weight: 3");
  EXPECT_THAT(std::tie(kto.desirable_weight, kto.undesirable_weight), FieldsAre(2, 3));
  const objectives::ObjectiveSettings reward = read("reward", "center_rewards_coefficient: 2, score_l2_reg: 3");
  EXPECT_THAT(std::tie(reward.center_rewards_coefficient, reward.score_l2_reg), FieldsAre(2, 3));
  EXPECT_THAT(read("ppo",
                   "adap_kl_ctrl: true, target: 2, horizon: 3, kl_estimator: k3, missing_eos_penalty: 4, "
                   "whiten_rewards: true, gamma: 0.5, lam: 0, cliprange: 0.6, cliprange_value: 7, vf_coef: 8")
                  .ppo,
              FieldsAre(0.2, Optional(FieldsAre(2, 3)), true, 4, true, 0.5, 0, 0.6, 7, 8));
  EXPECT_EQ(read("ppo", "init_kl_coef: 0.3").ppo.kl_coef, 0.3);
  EXPECT_THAT(read("grpo",
                   "epsilon: 0.1, delta: 2, scale_rewards: False, importance_sampling_level: sequence, "
                   "mask_truncated_completions: true")
                  .grpo,
              FieldsAre(0.1, 0.1, 2, objectives::RewardScale::kNone, true, true, 1, 1.05, true));
}

TEST_F(ObjectiveOptionsTest, KeysAtTheirDefaultsAreTakenByAnyObjectiveAndLoss) {
  EXPECT_EQ(read("orpo", "label_smoothing: 0, disable_dropout: true").name, "orpo");
  EXPECT_EQ(read("dpo", "loss_type: Sigmoid, label_smoothing: 0").losses.at(0).type, "sigmoid");
  EXPECT_EQ(read("dpo", "loss_type: ipo, label_smoothing: 0.0, discopop_tau: 5e-2").losses.at(0).type, "ipo");
  EXPECT_EQ(read("dpo", "loss_type: [ipo, robust], label_smoothing: 0.1").label_smoothing, 0.1);
}

TEST_F(ObjectiveOptionsTest, WhatCannotBeHonouredIsRefusedWithItsPlace) {
  struct Case {
    const char* objective;
    const char* keys;
    const char* message;
  };
  for (const Case& test : std::initializer_list<Case>{
           {"orpo", "label_smoothing: 0.1", "it is for dpo, cpo"},
           {"orpo", "loss_type: sigmoid", "orpo does not use it"},
           {"cpo", "ref_model_name_or_path: m", "it is for dpo, kto"},
           {"dpo", "cpo_alpha: 0", "it is for cpo"},
           {"ppo", "disable_dropout: false", "ppo does not use it"},
           {"grpo", "residual_dropout: 0.1", "grpo does not use it"},
           {"dpo", "loss_type: simpo", "Choose from sigmoid, "},
           {"dpo", "loss_type: []", "must name a loss"},
           {"cpo", "loss_type: [hinge, ipo]", "Keep one"},
           {"dpo", "loss_type: [hinge, ipo], loss_weights: [1]", "one number for each"},
           {"dpo", "loss_weights: [1x]", "a number from 0"},
           {"dpo", "loss_weights: [nan]", "a number from 0"},
           {"dpo", "loss_weights: [-1]", "a number from 0"},
           {"dpo", "loss_weights: [0]", "nothing is learnt"},
           {"dpo", "label_smoothing: 0.5", "below 0.5"},
           {"dpo", "loss_type: hinge, label_smoothing: 0.1", "hinge does not use it (it is for sigmoid, robust"},
           {"dpo", "loss_type: exo_pair, label_smoothing: 0", "exo_pair needs it to be above 0"},
           {"dpo", "discopop_tau: 1", "it is for discopop"},
           {"cpo", "simpo_gamma: 1", "it is for simpo"},
           {"kto", "beta: 0", "no preference is learnt"},
           {"ppo", "gamma: 1.1", "from 0 to 1"},
           {"ppo", "target: 1", "Set adap_kl_ctrl"},
           {"ppo", "adap_kl_ctrl: true, kl_coef: 0", "cannot move it"},
           {"grpo", "delta: 1", "above 1"},
           {"grpo", "loss_type: sapo, epsilon_high: 0.3", "sapo does not use it"},
           {"grpo", "sapo_temperature_neg: 2", "it is for sapo"},
       }) {
    EXPECT_THAT([&] { read(test.objective, test.keys); }, RefusesWith("recipe.yaml, line 1", test.message))
        << test.keys;
  }
}

}  // namespace
}  // namespace preftune::app
