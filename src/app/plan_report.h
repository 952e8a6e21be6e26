// What `preftune plan` prints, for people and for programs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/longest_row.h"
#include "plan/planner.h"

namespace preftune::app {

// Of a run whose length is known.
struct RunLength {
  int64_t steps = 0;
  int64_t checkpoints = 0;  // The most that are on the disk at once.
};

struct PlanReport {
  const plan::PlannedJob& job;
  const job::RunSettings& run;
  const runtime::Machine& machine;
  const plan::Plan& plan;
  std::vector<std::string> remedies;
  std::optional<plan::LongestRows> longest;
  std::optional<RunLength> length;

  std::string text() const;
  std::string json() const;

  // These need the length.
  double hours() const;
  int64_t disk_bytes() const;
};

}  // namespace preftune::app
