// op::Sequences as a kernel sees it. All of it is read from device memory, so a replayed graph sees each step's own.
#pragma once

#include <cstdint>

#include "backend/delta_operations.h"
#include "cuda/matrix.cuh"

namespace preftune::cuda {

struct DeviceSequences {
  // Implicit, like Matrix.
  DeviceSequences(const op::Sequences& sequences)
      : data(static_cast<const op::Segment*>(sequences.device_segments.data)),
        cache_rows(sequences.cache_rows.empty() ? nullptr : sequences.cache_rows.row<int32_t>()),
        count(static_cast<int>(sequences.device_segments.bytes() / sizeof(op::Segment))) {}

  __device__ op::Segment operator[](int segment) const { return data[segment]; }

  __device__ bool cached() const { return cache_rows != nullptr; }
  // Whether it starts from the final state of another segment.
  __device__ bool follows(int segment) const { return !cached() && data[segment].prefix_count > 0; }

  __device__ int prompt_of(int follower) const {
    while (data[follower].prefix_count > 0) --follower;
    return follower;
  }

  __device__ int segment_of(int row) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (data[middle].query_begin <= row) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  const op::Segment* data;
  const int32_t* cache_rows;
  int count;
};

}  // namespace preftune::cuda
