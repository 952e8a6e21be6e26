// Lists and dictionaries as Python and NumPy print them, which is how pandas saves them in a cell.
#pragma once

#include <string>
#include <string_view>

namespace preftune::data {

// The same value as JSON text. Any other text gives something that a JSON parser refuses.
std::string python_as_json(std::string_view text);

}  // namespace preftune::data
