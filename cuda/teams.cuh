// A team is the threads that share one sum: part of a warp for a short row, and a whole block for a long one. It runs
// along x, and a block's teams along y.
#pragma once

#include <bit>
#include <cstdint>

#include "cuda/reduce.cuh"

namespace preftune::cuda {

// The block for rows that take this many accesses each. It consists of whole warps, as threads_for_row() chooses them.
inline dim3 block_of_teams(int64_t accesses, int of_a_thread = 2) {
  constexpr unsigned kThreadsOfSmallTeams = 256;
  const unsigned team =
      accesses < kLanes ? std::bit_ceil(static_cast<unsigned>(accesses)) : threads_for_row(accesses, of_a_thread);
  return {team, team <= kLanes ? kThreadsOfSmallTeams / team : 1};
}

// Every thread of the block calls this, even in a team that has no row. A team's threads get the same bits.
__device__ __forceinline__ float team_sum(float value) {
  if (blockDim.x > kLanes) return block_sum(value);
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) value += from_partner(value, distance);
  return value;
}

}  // namespace preftune::cuda
