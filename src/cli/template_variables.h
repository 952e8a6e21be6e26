// The option chat_template_kwargs, as a chat template takes it.
#pragma once

#include <string>

#include "cli/options.h"

namespace preftune::cli {

// A JSON object, or empty if there are none. Throws InputError.
std::string template_variables(const Options& options);

}  // namespace preftune::cli
