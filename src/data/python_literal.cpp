#include "data/python_literal.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/ascii.h"

namespace preftune::data {
namespace {

// Appends, as JSON, the Python string at the start of `text`, and returns what follows it.
std::string_view convert_string(std::string_view text, std::string& json) {
  json += '"';
  size_t at = 1;
  for (; at < text.size() && text[at] != text[0]; ++at) {
    if (static_cast<unsigned char>(text[at]) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(text[at]));
      continue;
    }
    if (text[at] != '\\' || at + 1 == text.size()) {
      json += text[at] == '"' ? std::string_view("\\\"") : text.substr(at, 1);
      continue;
    }
    const char kind = text[++at];
    if (kind == 'U' && at + 8 < text.size()) {
      uint32_t code = 0;
      if (std::from_chars(&text[at + 1], &text[at + 9], code, 16).ptr != &text[at + 9]) return {};
      if (code > 0x10FFFF) return {};
      json += code < 0x10000 ? fmt::format("\\u{:04x}", code)
                             : fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
      at += 8;
    } else {
      json += kind == '\'' ? "'" : kind == 'x' ? "\\u00" : std::string{'\\', kind};
    }
  }
  if (at == text.size()) return {};
  json += '"';
  return text.substr(at + 1);
}

}  // namespace

// NumPy puts no commas between items.
std::string python_as_json(std::string_view text) {
  std::string json;
  while (!(text = trimmed(text)).empty()) {
    const bool opens_value = std::string_view(",:]}").find(text[0]) == std::string_view::npos;
    if (opens_value && !json.empty() && std::string_view(",:[{").find(json.back()) == std::string_view::npos) {
      json += ',';
    }
    if (text[0] == '\'' || text[0] == '"') {
      text = convert_string(text, json);
      continue;
    }
    const std::string_view word = text.substr(0, std::max<size_t>(text.find_first_of(",:[]{}'\" \t\r\n"), 1));
    json += word == "None" || word == "nan" ? "null" : word == "True" ? "true" : word == "False" ? "false" : word;
    if (word.ends_with('.')) json += '0';
    text.remove_prefix(word.size());
  }
  return json;
}

}  // namespace preftune::data
