// Turns the CUDA runtime's status codes into errors.
#pragma once

#include <cuda_runtime_api.h>

namespace preftune::cuda {

// Throws Error unless `status` is cudaSuccess. `what` names the call or the kernel.
void check(cudaError_t status, const char* what);

}  // namespace preftune::cuda
