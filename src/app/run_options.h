// The options that say where a run's results go and when they are saved.
#pragma once

#include "app/options.h"
#include "train/run_settings.h"

namespace preftune::app {

train::RunSettings run_settings(const Options& options);

// `strategy` is steps, epoch or no.
train::Interval interval(const std::string& strategy, double steps);

}  // namespace preftune::app
