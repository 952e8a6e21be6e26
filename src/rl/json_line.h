// JSON as the user's programs are sent it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace preftune::rl {

// In ASCII, so that neither a program's locale nor its idea of a line end matters.
inline std::string json_line(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace preftune::rl
