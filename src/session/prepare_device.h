// What a planned job does to its device before it loads a model.
#pragma once

#include "plan/planner.h"
#include "runtime/runtime.h"

namespace preftune::session {

// Collective. Lets NCCL take its buffers, and then takes all the memory that the job will need.
void prepare_device(const runtime::Runtime& runtime, const plan::Candidate& plan);

}  // namespace preftune::session
