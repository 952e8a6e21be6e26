// What `preftune plan` prints, for people and for programs.
#pragma once

#include <string>
#include <vector>

#include "train/plan/planner.h"

namespace preftune::app {

struct PlanReport {
  const train::PlannedJob& job;
  const runtime::Machine& machine;
  const train::Plan& plan;
  std::vector<std::string> remedies;

  std::string text() const;
  std::string json() const;
};

}  // namespace preftune::app
