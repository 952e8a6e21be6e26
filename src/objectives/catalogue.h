// The objectives by name: what each asks of a job, and how to make one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "objectives/loss_type.h"
#include "objectives/objective.h"
#include "objectives/settings.h"

namespace preftune::objectives {

// When the experts' balancing loss is added, with config.json's weight, if the recipe gives none.
enum class RouterLoss : uint8_t { kNever, kIfModelOutputsLogits, kAlways };

struct ObjectiveKind {
  std::string name;
  data::RowShape shape = data::RowShape::kPair;
  RouterLoss router_loss = RouterLoss::kNever;
  std::unique_ptr<Objective> (*make)(const ObjectiveSettings&) = nullptr;
  std::vector<LossType> loss_types;  // None if it has no such choice.
};

std::span<const ObjectiveKind> objective_kinds();
const ObjectiveKind& objective_kind(const std::string& name);

// An OnlineObjective where the rows are prompts.
std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings);

// What to tell the user if KTO's weights do not offset the imbalance of a data set with so many rows of each class.
std::optional<std::string> kto_balance_warning(const ObjectiveSettings& settings, int64_t desirable,
                                               int64_t undesirable);

std::unique_ptr<Objective> make_orpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_dpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_cpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_kto(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_sft(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_reward(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_ppo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_rloo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_grpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_distill(const ObjectiveSettings& settings);

std::vector<LossType> dpo_loss_types();
std::vector<LossType> cpo_loss_types();
std::vector<LossType> kto_loss_types();
std::vector<LossType> grpo_loss_types();

}  // namespace preftune::objectives
