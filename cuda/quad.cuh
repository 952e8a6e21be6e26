// Sums and maxima over four neighbouring lanes.
#pragma once

#include "cuda/device.cuh"

namespace preftune::cuda {

// Four neighbouring lanes share a row, in plain kernels as in a tensor core's result.
inline constexpr int kQuad = 4;

__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(0xFFFFFFFF, value, 1));
  return fmaxf(value, __shfl_xor_sync(0xFFFFFFFF, value, 2));
}

__device__ __forceinline__ float quad_sum(float value) {
  value += __shfl_xor_sync(0xFFFFFFFF, value, 1);
  return value + __shfl_xor_sync(0xFFFFFFFF, value, 2);
}

}  // namespace preftune::cuda
