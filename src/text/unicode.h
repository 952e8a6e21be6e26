// UTF-8 and the Unicode properties that tokenizers and templates need. Text must be valid UTF-8 unless stated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace preftune::text {

// The offset of the first byte that is not part of valid UTF-8, or npos.
size_t find_invalid_utf8(std::string_view bytes);

// Puts U+FFFD in place of each maximal invalid subpart, as Unicode recommends and Python and Rust do.
std::string repair_utf8(std::string_view bytes);

// These read the character that starts, or ends, at byte `at`, and move `at` over it.
char32_t next_character(std::string_view text, size_t& at);
char32_t previous_character(std::string_view text, size_t& at);

// Surrogates are code points, but not characters.
inline bool is_character(int64_t code) { return (code >= 0 && code < 0xD800) || (code >= 0xE000 && code <= 0x10FFFF); }

void append_character(std::string& text, char32_t character);
size_t count_characters(std::string_view text);

bool is_whitespace(char32_t character);
bool is_letter(char32_t character);
bool is_digit(char32_t character);
bool is_upper(char32_t character);
bool is_lower(char32_t character);
bool is_word_character(char32_t character);  // \w
bool is_printable(char32_t character);       // As Python's str.isprintable.

// These drop the leading, or trailing, characters for which `matches` holds.
template <class Predicate>
std::string_view trim_front(std::string_view text, const Predicate& matches) {
  size_t begin = 0;
  for (size_t at = 0; at < text.size() && matches(next_character(text, at));) begin = at;
  return text.substr(begin);
}

template <class Predicate>
std::string_view trim_back(std::string_view text, const Predicate& matches) {
  size_t end = text.size();
  for (size_t at = end; at > 0 && matches(previous_character(text, at));) end = at;
  return text.substr(0, end);
}

// Case is mapped a character at a time, without regard to context.
std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);

enum class NormalForm { kNfc, kNfd, kNfkc, kNfkd };
std::string to_normal_form(std::string_view text, NormalForm form);

}  // namespace preftune::text
