// Parses the text of one record.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace preftune::data {

// Throws InputError, which does not name the place, unless the line holds one object.
nlohmann::ordered_json parse_json_line(std::string_view line);

}  // namespace preftune::data
