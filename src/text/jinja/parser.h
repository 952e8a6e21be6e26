// Parses a template into its statements.
#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace preftune::text::jinja {

// `line` follows the parser, so that the caller can say where an InputError arose.
Body parse(std::string_view source, int& line);

}  // namespace preftune::text::jinja
