// Counts in messages.
#pragma once

#include <string>
#include <string_view>

#include "base/log.h"

namespace preftune::inline base {

// "1 row", "1,024 rows"
template <class Integer>
std::string counted(Integer count, std::string_view noun) {
  const char* ending = count == 1 ? "" : noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{} {}{}", format_count(static_cast<int64_t>(count)), noun, ending);
}

}  // namespace preftune::inline base
