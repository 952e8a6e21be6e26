// Writes JSON text without building a tree. Bytes above ASCII are copied, so a parser will find any that are invalid.
#pragma once

#include <string>
#include <string_view>

namespace preftune::data {

inline void append_json_string(std::string& json, std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  json += '"';
  size_t copied = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte >= ' ' && byte != '"' && byte != '\\') continue;
    json.append(text, copied, at - copied) += '\\';
    copied = at + 1;
    if (byte == '\n') {
      json += 'n';
    } else if (byte < ' ') {
      json += {'u', '0', '0', kDigits[byte >> 4], kDigits[byte & 15]};
    } else {
      json += text[at];
    }
  }
  json.append(text, copied) += '"';
}

// Before each value of an array, or name of an object, that is being written.
inline void separate_json(std::string& json) {
  if (json.back() != '[' && json.back() != '{') json += ',';
}

inline void append_json_name(std::string& json, std::string_view name) {
  separate_json(json);
  append_json_string(json, name);
  json += ':';
}

}  // namespace preftune::data
