// Reads the options of PPO's and GRPO's rounds and rewards.
#pragma once

#include "app/options.h"
#include "train/settings.h"

namespace preftune::app {

// The choices that would otherwise be the planner's go into `layout`.
train::OnlineSettings online_settings(const Options& options, runtime::LayoutSettings& layout);

}  // namespace preftune::app
