// Reads the options of the optimiser and of its learning rate. Both throw InputError.
#pragma once

#include "cli/options.h"
#include "job/settings.h"

namespace preftune::app {

optim::OptimizerSettings optimizer_settings(const cli::Options& options);
job::ScheduleSettings schedule_settings(const cli::Options& options);

}  // namespace preftune::app
