// The keys by which TRL and axolotl choose experiment trackers.
#pragma once

#include "cli/dialects/draft.h"

namespace preftune::cli {

// Adds the trackers that the key turns on to report_to, which then has only tensorboard, wandb and mlflow. As a flag,
// report_to replaces what the recipe chose.
void choose_trackers(Draft& draft, const Entry& entry);

// In axolotl, naming a project turns its tracker on.
void set_tracker_project(Draft& draft, const Entry& entry);

}  // namespace preftune::cli
