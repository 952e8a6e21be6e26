// What to change in a job that does not fit.
#pragma once

#include <string>
#include <vector>

#include "train/plan/rehearsal.h"

namespace preftune::train {

// Each has been rehearsed, and is enough by itself. There is always one: more memory.
std::vector<std::string> remedies(const PlannedJob& job, const runtime::Machine& machine);

}  // namespace preftune::train
