// The objectives by name: their settings, what each asks of a job, and how to make one.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "objectives/objective.h"

namespace preftune {

struct ObjectiveSettings {
  std::string name;
  double beta = 0;
  double label_smoothing = 0;
};

struct ObjectiveKind {
  RowShape shape = RowShape::kPair;
  // The weight of the experts' balancing loss where the recipe gives none. Unset: the model's own, if it has one.
  std::optional<double> router_loss;
};

const ObjectiveKind& objective_kind(const std::string& name);

// An OnlineObjective where the rows are prompts.
std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings);

std::unique_ptr<Objective> make_orpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_dpo(const ObjectiveSettings& settings);

}  // namespace preftune
