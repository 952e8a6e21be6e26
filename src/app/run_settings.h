// The options that say where a run's results go and when they are saved.
#pragma once

#include "cli/options.h"
#include "job/run_settings.h"

namespace preftune::app {

job::RunSettings run_settings(const cli::Options& options);

// `strategy` is steps, epoch or no.
job::Interval interval(const std::string& strategy, double steps);

}  // namespace preftune::app
