// Runs the gated delta rule in scratch memory whose size depends on the number of tokens, and not on how they are
// divided into rows. Each segment needs a state of its own there, so many short rows are run in several waves.
#pragma once

#include "backend/delta_operations.h"
#include "backend/device.h"

namespace preftune::nn {

// Each fills in the operation's `scratch`.
void run_in_waves(Device& device, const op::DeltaRuleForward& op);
void run_in_waves(Device& device, const op::DeltaRuleBackward& op);

}  // namespace preftune::nn
