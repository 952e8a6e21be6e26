// Renders a parsed template by walking its tree.
#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace preftune::jinja {

// Of variables with one name, the last counts. `line` follows the evaluator, so that the caller can say where an
// InputError arose.
std::string evaluate(const Body& body, const Dict& variables, int& line);

}  // namespace preftune::jinja
