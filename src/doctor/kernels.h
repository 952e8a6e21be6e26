// Checks a device's kernels on a sample of the table of cases.
#pragma once

#include "backend/backend.h"
#include "doctor/finding.h"

namespace preftune::doctor {

// A GPU is held against the CPU, and the CPU against plain loops. Each operation that disagrees is a failure.
Findings check_kernels(Backend& backend);

}  // namespace preftune::doctor
