// The recipe that a run leaves behind. dialects/translate.h reads recipes.
#pragma once

#include <string>

#include "cli/options.h"

namespace preftune::cli {

// Every option of the command that has a value, under our own names and without secrets. Comments at the end name
// the commits that were taken from the hub. It leaves out the permissions to overwrite a run and to resume with
// changes, which were given to one job, and must not pass to whoever runs the text.
std::string recipe_text(const Options& options);

// For a model card, which is published: only the options that bear on the result and differ from their defaults,
// without shell lines, and with the last part of each path.
std::string public_recipe_text(const Options& options);

}  // namespace preftune::cli
