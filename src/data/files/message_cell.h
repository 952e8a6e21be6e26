// A table's cell that holds a list of messages: as JSON, or as Python or NumPy print one, which is what pandas saves.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace preftune::data {

// The list as JSON, or nothing if the cell is any other text. Throws InputError, which does not name the place, if it
// starts as such a list and is broken.
std::optional<std::string> messages_in_cell(std::string_view cell);

}  // namespace preftune::data
