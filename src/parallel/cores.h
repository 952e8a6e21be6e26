// Divides a node's cores among its ranks.
#pragma once

#include <vector>

#include "parallel/communicator.h"

namespace preftune::parallel {

struct Cores {
  std::vector<int> allowed;  // Those that this rank may run on.
  double share = 0;          // Each counts for one over the number of ranks that may, within the container's CPU quota.
};

// Both are collective over `node`. The threads are OMP_NUM_THREADS if it is set, or else the share.
Cores cores_of_this_rank(const Communicator& node);
int threads_for_this_rank(const Communicator& node);

}  // namespace preftune::parallel
