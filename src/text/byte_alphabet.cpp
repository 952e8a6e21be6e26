#include "text/byte_alphabet.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "text/unicode.h"

namespace preftune::text {
namespace {

// Bytes that are visible in Latin-1 stand for themselves. The other 68 take the characters from U+0100 on, in order.
struct Alphabet {
  std::array<char32_t, 256> character_of{};
  std::array<int16_t, 256 + 68> byte_of{};

  constexpr Alphabet() {
    byte_of.fill(-1);
    char32_t spare = 0x100;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      character_of[byte] = visible ? byte : spare++;
      byte_of[character_of[byte]] = static_cast<int16_t>(byte);
    }
  }
};

constexpr Alphabet kAlphabet;

}  // namespace

std::string to_byte_alphabet(std::string_view bytes) {
  const auto character_of = [](char byte) { return kAlphabet.character_of[static_cast<uint8_t>(byte)]; };
  const auto wide = std::ranges::count_if(bytes, [&](char byte) { return character_of(byte) >= 0x80; });
  std::string token(bytes.size() + wide, '\0');
  char* out = token.data();
  for (const char byte : bytes) {
    const char32_t character = character_of(byte);
    if (character >= 0x80) *out++ = static_cast<char>(0xC0 | character >> 6);  // All are below U+0800.
    *out++ = static_cast<char>(character < 0x80 ? character : 0x80 | (character & 0x3F));
  }
  return token;
}

std::optional<std::string> from_byte_alphabet(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const char32_t character = next_character(token, at);
    if (character >= kAlphabet.byte_of.size() || kAlphabet.byte_of[character] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.byte_of[character]);
  }
  return bytes;
}

std::string to_byte_token(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<uint8_t> from_byte_token(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return byte;
}

}  // namespace preftune::text
