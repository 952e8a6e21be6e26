// From options to the typed settings of a job. Combinations that cannot be honoured are refused here.
#pragma once

#include "app/options.h"
#include "train/settings.h"

namespace preftune::app {

runtime::RuntimeSettings runtime_settings(const Options& options);
load::ModelSettings model_settings(const Options& options);
data::DatasetSettings dataset_settings(const Options& options);
objectives::ObjectiveSettings objective_settings(const Options& options);
train::JobSettings job_settings(const Options& options);
train::TrainSettings train_settings(const Options& options);

std::optional<DType> dtype_unless_auto(const Options& options, std::string_view name);

}  // namespace preftune::app
