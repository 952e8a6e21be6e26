#include "objectives/catalogue.h"

#include <algorithm>

#include "base/error.h"

namespace preftune::objectives {

std::span<const ObjectiveKind> objective_kinds() {
  static const std::vector<ObjectiveKind> kinds{
      {"orpo", data::RowShape::kPair, RouterLoss::kIfModelOutputsLogits, make_orpo},
      {"dpo", data::RowShape::kPair, RouterLoss::kAlways, make_dpo, dpo_loss_types()},
      {"cpo", data::RowShape::kPair, RouterLoss::kIfModelOutputsLogits, make_cpo, cpo_loss_types()},
      {"kto", data::RowShape::kUnpaired, RouterLoss::kAlways, make_kto, kto_loss_types()},
      {"sft", data::RowShape::kCompletion, RouterLoss::kAlways, make_sft},
      {"reward", data::RowShape::kRanking, RouterLoss::kNever, make_reward},
      {"ppo", data::RowShape::kPrompt, RouterLoss::kNever, make_ppo},
      {"grpo", data::RowShape::kPrompt, RouterLoss::kAlways, make_grpo, grpo_loss_types()},
      {"rloo", data::RowShape::kPrompt, RouterLoss::kAlways, make_rloo},
      {"distill", data::RowShape::kPrompt, RouterLoss::kNever, make_distill},
  };
  return kinds;
}

const ObjectiveKind& objective_kind(const std::string& name) {
  const std::span<const ObjectiveKind> kinds = objective_kinds();
  const auto kind = std::ranges::find(kinds, name, &ObjectiveKind::name);
  require(kind != kinds.end(), "the objective is known");
  return *kind;
}

std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings) {
  return objective_kind(settings.name).make(settings);
}

}  // namespace preftune::objectives
