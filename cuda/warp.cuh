// What the lanes of a warp exchange. All 32 call these together.
#pragma once

#include "cuda/device.cuh"

namespace preftune::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
// Four neighbouring lanes share a row, in plain kernels as in a tensor core's result.
inline constexpr int kQuad = 4;

// Passing it through a shuffle tells the compiler that all lanes agree, so a branch on it needs no reconvergence.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x) / kLanes, 0);
}

// The value of the lane whose number differs from this one's in the bit `distance`.
template <class T>
__device__ __forceinline__ T from_partner(T value, int distance) {
  return __shfl_xor_sync(kWholeWarp, value, distance);
}

__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, from_partner(value, 1));
  return fmaxf(value, from_partner(value, 2));
}

__device__ __forceinline__ float quad_sum(float value) {
  value += from_partner(value, 1);
  return value + from_partner(value, 2);
}

}  // namespace preftune::cuda
