// The option table, for people.
#pragma once

#include <string>

#include "app/option_table.h"

namespace preftune::app {

// What --help prints below a command's usage.
std::string options_help(Command command);

// docs/options.md
std::string options_reference();

}  // namespace preftune::app
