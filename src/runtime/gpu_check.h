// Before a job relies on a GPU, each rank runs the job's operations there and compares them with float64.
#pragma once

#include <functional>

#include "backend/any_operation.h"
#include "runtime/runtime.h"

namespace preftune::runtime {

// Collective, and does nothing on CPUs. `dry_run` runs this rank's part of the job on a ShapeBackend with that
// observer. A wrong or unrepeatable result fails the job, and a product that cuBLASLt refuses is a warning. What has
// passed is not run again with the same build, GPU and libraries.
void check_gpu(const Runtime& runtime, const std::function<void(const OperationObserver&)>& dry_run);

}  // namespace preftune::runtime
