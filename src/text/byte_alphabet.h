// The two ways in which vocabularies spell raw bytes: GPT-2's printable character for each, and "<0x0A>" tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace preftune::text {

std::string to_byte_alphabet(std::string_view bytes);

// Nothing if the token has a character outside the alphabet.
std::optional<std::string> from_byte_alphabet(std::string_view token);

std::string to_byte_token(uint8_t byte);
std::optional<uint8_t> from_byte_token(std::string_view token);

}  // namespace preftune::text
