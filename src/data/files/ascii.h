// Operations on text that need not be valid UTF-8.
#pragma once

#include <algorithm>
#include <string_view>

#include "base/ascii.h"

namespace preftune {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

inline bool is_digits(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

// Takes the text up to the next `separator`, and the separator, from the front of `text`.
inline std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

}  // namespace preftune
