// Values as text, spelled as Python spells them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace preftune::text::jinja {

std::string to_text(const Value& value);  // str(value)
std::string to_repr(const Value& value);  // repr(value)

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style);  // json.dumps(value, ...)

std::string format_percent(std::string_view format, const Value& values);        // format % values
std::string format_braces(std::string_view format, const Arguments& arguments);  // format.format(...)

}  // namespace preftune::text::jinja
