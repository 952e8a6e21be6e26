// Sums and maxima over the threads of a block, in a fixed order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/range.h"
#include "cuda/warp.cuh"

namespace preftune::cuda {

inline constexpr int kMaxRowThreads = 512;

// The size of a block that works on one row: whole warps, and a few accesses for each thread where the row allows.
inline int threads_for_row(int64_t accesses, int of_a_thread = 2) {
  return static_cast<int>(
      std::clamp<int64_t>(round_up(ceil_div(accesses, of_a_thread), kLanes), kLanes, kMaxRowThreads));
}

// Every thread of a one-dimensional block of whole warps calls this, and gets the same bits.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, from_partner(value, distance));
  }
  if (blockDim.x == kLanes) return value;

  __shared__ T of_warp[kMaxRowThreads / kLanes];
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kLanes; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // The next call writes to the same array.
  return value;
}

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

__device__ __forceinline__ float block_max(float value) {
  return block_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace preftune::cuda
