// What `preftune plan` prints, for people and for programs.
#pragma once

#include <string>
#include <vector>

#include "train/plan/planner.h"

namespace preftune {

struct PlanReport {
  const PlannedJob& job;
  const Machine& machine;
  const Plan& plan;
  std::vector<std::string> remedies;

  std::string text() const;
  std::string json() const;
};

}  // namespace preftune
