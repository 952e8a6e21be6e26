// The settings of NCCL that we choose, unless the user has.
#pragma once

namespace preftune::cuda {

// Turns NVLS off, because an NVSwitch does not sum in a fixed order. A user's own choice stands, whether it is in the
// environment or in the user's file of NCCL settings. It must come before the first communicator.
void set_nccl_defaults();

// NCCL_MAX_CTAS, or 0 if it is not set.
int users_most_nccl_blocks();

}  // namespace preftune::cuda
