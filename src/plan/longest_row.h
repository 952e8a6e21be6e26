// How far a job's limits on lengths can be raised, or must be lowered, on a machine.
#pragma once

#include <optional>

#include "plan/planned_job.h"
#include "runtime/machine.h"

namespace preftune::plan {

struct LongestRows {
  Workload workload;
  std::optional<int64_t> positions;  // The model's, if the rows reach them, so that longer ones were not tried.
};

// To within a sixteenth, under the job's other settings. Nothing if even short rows do not fit.
std::optional<LongestRows> longest_that_fits(const PlannedJob& job, const runtime::Machine& machine, bool job_fits);

}  // namespace preftune::plan
