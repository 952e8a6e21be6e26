// The options that say how records become rows.
#pragma once

#include "cli/options.h"
#include "data/settings.h"

namespace preftune::cli {

// For the shape of rows that the chosen objective takes, or for the given one.
data::DatasetSettings dataset_settings(const Options& options);
data::DatasetSettings dataset_settings(const Options& options, data::RowShape shape);

}  // namespace preftune::cli
