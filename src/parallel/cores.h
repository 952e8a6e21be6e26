// Divides a node's cores among its ranks.
#pragma once

#include "parallel/communicator.h"

namespace preftune {

// OMP_NUM_THREADS if it is set. Otherwise each core that this rank may run on counts for one over the number of ranks
// that may, within the container's CPU quota. Collective over `node`.
int threads_for_this_rank(const Communicator& node);

}  // namespace preftune
