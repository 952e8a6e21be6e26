// What `preftune plan` prints, for people and for programs.
#pragma once

#include <string>
#include <vector>

#include "plan/planner.h"

namespace preftune::app {

struct PlanReport {
  const plan::PlannedJob& job;
  const job::RunSettings& run;
  const runtime::Machine& machine;
  const plan::Plan& plan;
  std::vector<std::string> remedies;

  std::string text() const;
  std::string json() const;
};

}  // namespace preftune::app
