// What kind of GPU a device is, and how fast it can be.
#pragma once

#include "backend/backend.h"
#include "cuda/attention.h"

namespace preftune::cuda {

struct Gpu {
  DeviceInfo info;
  AttentionLimits limits;
  int capability = 0;  // 10 * major + minor
  int multiprocessors = 0;
  // FLOP/s of dense products at the highest clock, with sums in fp32.
  double fp32_flops = 0;
  double tensor_core_flops = 0;
};

// Makes `device` the calling thread's. Throws InputError if it is older than Turing, and Error if the build has no code
// for it.
Gpu select_gpu(int device);

}  // namespace preftune::cuda
