#include "objectives/catalogue.h"

namespace preftune {

const ObjectiveKind& objective_kind(const std::string& name) {
  static const std::map<std::string, ObjectiveKind> kinds{
      {"orpo", {RowShape::kPair, std::nullopt, make_orpo}},
      {"dpo", {RowShape::kPair, 0.001, make_dpo, dpo_loss_types()}},
      {"cpo", {RowShape::kPair, std::nullopt, make_cpo, cpo_loss_types()}},
      {"kto", {RowShape::kUnpaired, 0.001, make_kto, kto_loss_types()}},
      {"sft", {RowShape::kCompletion, 0.001, make_sft}},
      {"reward", {RowShape::kRanking, 0, make_reward}},
      {"ppo", {RowShape::kPrompt, 0, make_ppo}},
      {"grpo", {RowShape::kPrompt, 0.001, make_grpo, grpo_loss_types()}},
  };
  return kinds.at(name);
}

std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings) {
  return objective_kind(settings.name).make(settings);
}

}  // namespace preftune
