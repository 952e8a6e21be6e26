// The recipe that a run leaves behind. dialects/translate.h reads recipes.
#pragma once

#include <string>

#include "cli/options.h"

namespace preftune::cli {

// Every option of the command that has a value, under our own names and without secrets. Comments at the end name
// the commits that were taken from the hub.
std::string recipe_text(const Options& options);

}  // namespace preftune::cli
