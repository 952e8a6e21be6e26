// Environment variables, where an empty one counts as unset.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>

namespace preftune {

// The value of the first of `names` that is set.
inline std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

}  // namespace preftune
