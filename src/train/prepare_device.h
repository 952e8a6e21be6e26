// What a planned job does to its device before it loads a model.
#pragma once

#include "train/plan/planner.h"

namespace preftune::train {

// Collective. Checks a GPU's arithmetic, lets NCCL take its buffers, and then takes all the memory that the job will
// need. `plan` comes from plan_to_run().
void prepare_device(const runtime::Runtime& runtime, const Trial& plan);

}  // namespace preftune::train
