// The settings of NCCL that give the same bits on every run.
#pragma once

namespace preftune::cuda {

// Turns NVLS off, because an NVSwitch does not sum in a fixed order. A user's own choice stands, whether it is in the
// environment or in the user's file of NCCL settings. It must come before the first communicator.
void set_nccl_defaults();

}  // namespace preftune::cuda
