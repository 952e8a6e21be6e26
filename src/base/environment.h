// Environment variables, where an empty one counts as unset.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>

#include "base/ascii.h"

namespace preftune::inline base {

// The value of the first of `names` that is set.
inline std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

// Whether the first of `names` that is set says yes, in any of huggingface_hub's spellings.
inline bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = lower_case(first_variable(names).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

}  // namespace preftune::inline base
