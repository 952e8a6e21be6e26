// Brings the samples of all data ranks together, as one row for each prompt.
#pragma once

#include <vector>

#include "data/example.h"
#include "parallel/communicator.h"

namespace preftune::rl {

// Collective. `mine` is from ShareSampler::take_samples(). Where an environment gave a group's episodes different
// prompts, the row's prompt is what they all begin with, and each has its own rest as tokens without loss. Throws
// RewardError if they share no token.
std::vector<data::Example> gather_groups(const parallel::Communicator& data_ranks, const data::Batch& prompts,
                                         int64_t group, std::vector<data::Example> mine);

}  // namespace preftune::rl
