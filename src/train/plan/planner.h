// Finds the fastest layout that fits, by rehearsing the job on each that the settings allow.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "train/plan/rehearsal.h"

namespace preftune::train {

struct Trial {
  runtime::Layout layout;
  Usage usage;            // Of the fullest rank.
  int64_t positions = 0;  // In the rotary table.
  int64_t overhead = 0;   // Outside the pool. On a CPU, that is what is offloaded.

  int64_t spare = 0;                      // Reserved too, if the device has it.
  std::shared_ptr<const PlannedJob> job;  // Only from plan_to_run().

  int64_t needed() const { return usage.reserve + overhead; }
};

struct Plan {
  bool fits = false;
  Trial chosen;                   // If nothing fits, the one that comes nearest.
  std::vector<Trial> runners_up;  // The best of each other way to place the state, the fastest first.
};

// Throws InputError if the settings allow no layout on so many ranks.
Plan make_plan(const PlannedJob& job, const runtime::Machine& machine);

// The same as make_plan().fits, sooner.
bool can_fit(const PlannedJob& job, const runtime::Machine& machine);

// For a job that is about to run. Throws an InputError with the remedies if it does not fit. `recorded` is a resumed
// run's layout, which is kept if it can be.
Trial plan_to_run(const PlannedJob& job, const runtime::Machine& machine, const std::string& recorded = "");

}  // namespace preftune::train
