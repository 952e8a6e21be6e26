// Starts the bridge, which is the Python program that serves users' reward functions, tools and environments.
// bridge/preftune_bridge/service.py describes its messages.
#pragma once

#include <memory>

#include "rl/request_program.h"

namespace preftune::rl {

// Throws InputError if the bridge is not installed.
std::unique_ptr<RequestProgram> start_bridge(const job::RewardSettings& rewards,
                                             const job::EnvironmentSettings& environment);

}  // namespace preftune::rl
