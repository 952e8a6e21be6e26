// Sums and maxima over the threads of a block, in a fixed order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/range.h"
#include "cuda/matrix.cuh"

namespace preftune::cuda {

inline constexpr int kLanes = 32;
inline constexpr int kMaxRowThreads = 512;

// Passing it through a shuffle tells the compiler that all lanes agree, so a branch on it needs no reconvergence.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x) / kLanes, 0);
}

// The size of a block that works on one row: whole warps, and a few accesses for each thread where the row allows.
inline int threads_for_row(int64_t accesses) {
  return static_cast<int>(std::clamp<int64_t>(round_up(ceil_div(accesses, 2), kLanes), kLanes, kMaxRowThreads));
}

// Every thread of a one-dimensional block of whole warps calls this, and gets the same bits.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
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

// A thread loads this many before it uses any, which keeps enough bytes in flight when there are few blocks.
inline constexpr int kFloatsInBatch = 16;

// Shares `count` floats among `threads` threads, at least a warp of them. Wherever the floats start, all but a few at
// each end are read 16 bytes at a time. `reader.add` takes a Pack of any size.
template <class Reader>
__device__ __forceinline__ void read_floats(const float* first, int64_t count, int64_t thread, int64_t threads,
                                            Reader& reader) {
  constexpr int kWidth = kVectorWidth<float>;
  const auto to_boundary = static_cast<int64_t>((0 - reinterpret_cast<uintptr_t>(first) / sizeof(float)) % kWidth);
  const int64_t head = to_boundary < count ? to_boundary : count;
  const int64_t tail = count - (count - head) % kWidth;
  if (thread < head) reader.add(load<1>(first + thread));

  constexpr int kBatch = kFloatsInBatch / kWidth;
  const int64_t step = threads * kWidth;
  int64_t at = head + thread * kWidth;
  for (; at + (kBatch - 1) * step < tail; at += kBatch * step) {
    Pack<kWidth> batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = load<kWidth>(first + at + i * step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) reader.add(batch[i]);
  }
  for (; at < tail; at += step) reader.add(load<kWidth>(first + at));
  if (tail + thread < count) reader.add(load<1>(first + tail + thread));
}

}  // namespace preftune::cuda
