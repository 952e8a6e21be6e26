// From options to the typed settings of a job. Combinations that cannot be honoured are refused here.
#pragma once

#include "cli/options.h"
#include "job/settings.h"

namespace preftune::app {

runtime::RuntimeSettings runtime_settings(const cli::Options& options);
load::ModelSettings model_settings(const cli::Options& options);
job::JobSettings job_settings(const cli::Options& options);
// Scoring is the forward pass of the reward objective.
job::JobSettings score_settings(const cli::Options& options);
job::TrainSettings train_settings(const cli::Options& options);

}  // namespace preftune::app
