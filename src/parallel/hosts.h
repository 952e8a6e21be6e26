// Ranks and their hosts, in messages.
#pragma once

#include <span>
#include <string>

namespace preftune::parallel {

std::string host_name();

// "0-3, 6, 7". `numbers` ascend.
std::string in_runs(std::span<const int> numbers);

// "rank 2 on gpu1", or "ranks 0-3, 6 on gpu1 and rank 9 on gpu2". `ranks` ascend. `hosts` is by rank, or empty.
std::string name_ranks(std::span<const int> ranks, std::span<const std::string> hosts);

}  // namespace preftune::parallel
