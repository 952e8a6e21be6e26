// A number that is all of a text.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace preftune::inline base {

// Nothing if it is out of range, or anything stands around it. `format` is that of std::from_chars.
template <class Number, class... Format>
std::optional<Number> exact_number(std::string_view text, Format... format) {
  Number number{};
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number, format...);
  return failure == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace preftune::inline base
