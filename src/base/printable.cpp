#include "base/printable.h"

#include <fmt/format.h>

#include <algorithm>

namespace preftune::inline base {
namespace {

// The bytes of the UTF-8 character with which `text` begins, or 0 if it begins with none.
size_t leading_character_bytes(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first < 0x80) return 1;
  const size_t bytes = first < 0xC2 || first > 0xF4 ? 0 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
  const auto continues = [](unsigned char byte) { return (byte & 0xC0) == 0x80; };
  return bytes > 0 && bytes <= text.size() && std::ranges::all_of(text.substr(1, bytes - 1), continues) ? bytes : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    const size_t bytes = leading_character_bytes(text);
    const auto first = static_cast<unsigned char>(text.front());
    if (bytes == 0) {
      shown += fmt::format("\\x{:02x}", first);
    } else if ((first < ' ' && first != '\n' && first != '\t') || first == 0x7F) {
      shown += fmt::format("\\u{:04x}", first);
    } else if (first == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0) {  // U+0080 to U+009F
      shown += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[1]));
    } else {
      shown += text.substr(0, bytes);
    }
    text.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return shown;
}

}  // namespace preftune::inline base
