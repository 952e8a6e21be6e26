// Finds the fastest layout that fits, by a dry run of the job on each that the settings allow.
#pragma once

#include <optional>
#include <vector>

#include "plan/dry_run.h"

namespace preftune::plan {

// A layout, and what a dry run on it has found.
struct Candidate {
  runtime::Layout layout;
  Usage usage;            // Of the fullest rank.
  int64_t positions = 0;  // In the rotary table.
  int64_t overhead = 0;   // Outside the pool. On a CPU, that is what is offloaded.

  int64_t spare = 0;                // Reserved too, if the device has it.
  bool has_room_for_cudnn = false;  // For its workspace, which is taken only if it is used.

  int64_t needed() const { return usage.reserve + overhead; }
};

struct Plan {
  bool fits = false;
  Candidate chosen;                   // If nothing fits, the one that comes nearest.
  std::vector<Candidate> runners_up;  // The best of each other way to place the state, the fastest first.
};

// Throws InputError if the settings allow no layout on so many ranks.
Plan make_plan(const PlannedJob& job, const runtime::Machine& machine);

// The same as make_plan().fits, sooner.
bool can_fit(const PlannedJob& job, const runtime::Machine& machine);

// For a job that is about to run. Throws an InputError with the remedies if it does not fit. `recorded` is a resumed
// run's layout, which is kept if it can be.
Candidate plan_to_run(const PlannedJob& job, const runtime::Machine& machine,
                      const std::optional<runtime::Layout>& recorded = {});

}  // namespace preftune::plan
