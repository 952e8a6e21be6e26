// How the threads of a block or a grid read one long run of floats.
#pragma once

#include <cstdint>

#include "cuda/matrix.cuh"

namespace preftune::cuda {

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
