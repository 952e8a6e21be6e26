// Renders a parsed template by walking its tree.
#pragma once

#include <string>
#include <vector>

#include "base/range.h"
#include "text/jinja/syntax.h"

namespace preftune::text::jinja {

// Of variables with one name, the last counts. `line` follows the evaluator, so that the caller can say where an
// InputError arose. `generated`, unless it is null, receives the bytes of the result that each generation block wrote.
std::string evaluate(const Body& body, const Dict& variables, int& line, std::vector<Range>* generated = nullptr);

}  // namespace preftune::text::jinja
