// What to change in a job that does not fit.
#pragma once

#include <string>
#include <vector>

#include "plan/dry_run.h"

namespace preftune::plan {

// Each has had a dry run, and is enough by itself. There is always one: more memory.
std::vector<std::string> remedies(const PlannedJob& job, const runtime::Machine& machine);

}  // namespace preftune::plan
