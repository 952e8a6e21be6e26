// Divides a step's samples among the updates of steps_per_generation.
#pragma once

#include <vector>

#include "base/random.h"
#include "data/example.h"

namespace preftune::rl {

// As in TRL, the samples are shuffled without regard to their groups, and cut into nearly equal shares: `count` of
// them, or one for each sample if those are fewer. Within a share, the samples of a prompt are one row again.
std::vector<std::vector<data::Example>> sample_shares(const std::vector<data::Example>& groups, int64_t count,
                                                      const RandomStream& random);

}  // namespace preftune::rl
