// A number that is all of a text.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace preftune {

// Nothing if it is out of range, or anything stands around it. `format` is that of std::from_chars.
template <class Number, class... Format>
std::optional<Number> exact_number(std::string_view text, Format... format) {
  Number number{};
  const char* const last = text.data() + text.size();
  const auto [end, failure] = std::from_chars(text.data(), last, number, format...);
  return failure == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

}  // namespace preftune
