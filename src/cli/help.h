// The option table, for people.
#pragma once

#include <string>

#include "cli/option_table.h"

namespace preftune::cli {

// What --help prints below a command's usage.
std::string options_help(Command command);

// docs/options.md
std::string options_reference();

}  // namespace preftune::cli
