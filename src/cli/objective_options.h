// The options that choose an objective and its loss.
#pragma once

#include "cli/options.h"
#include "objectives/settings.h"

namespace preftune::cli {

objectives::ObjectiveSettings objective_settings(const Options& options);

}  // namespace preftune::cli
