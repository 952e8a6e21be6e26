// Reads the options of PPO's and GRPO's steps and rewards.
#pragma once

#include "cli/options.h"
#include "job/settings.h"

namespace preftune::app {

// The choices that would otherwise be the planner's go into `layout`.
job::OnlineSettings online_settings(const cli::Options& options, runtime::LayoutSettings& layout);

}  // namespace preftune::app
