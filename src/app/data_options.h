// The settings of a data set whose shape does not come from an objective.
#pragma once

#include "app/options.h"
#include "data/settings.h"

namespace preftune::app {

data::DatasetSettings dataset_settings(const Options& options, data::RowShape shape);

}  // namespace preftune::app
