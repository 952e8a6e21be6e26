#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace preftune::text {
namespace {

bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

// The first byte from `at` on that is not ASCII, or the end.
size_t skip_ascii(std::string_view bytes, size_t at) {
  for (uint64_t eight = 0; at + sizeof eight <= bytes.size(); at += sizeof eight) {
    std::memcpy(&eight, bytes.data() + at, sizeof eight);
    if ((eight & 0x8080808080808080) != 0) break;
  }
  while (at < bytes.size() && is_ascii(bytes[at])) ++at;
  return at;
}

struct Sequence {
  size_t length;
  bool valid;
};

// The character at the front of `bytes`, or the longest start of one. Follows table 3-7 of the Unicode standard.
Sequence scan(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, true};
  if (lead < 0xC2 || lead > 0xF4) return {1, false};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size() || static_cast<uint8_t>(bytes[i]) < low || static_cast<uint8_t>(bytes[i]) > high) {
      return {i, false};
    }
  }
  return {length, true};
}

bool in_categories(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  return first <= category && category <= last;
}

// utf8proc_decompose does the same, but takes quadratic time over a long run of combining marks.
std::vector<int32_t> decompose(std::string_view text, utf8proc_option_t flags) {
  std::vector<int32_t> characters;
  for (size_t at = 0; at < text.size();) {
    int32_t parts[32];
    const auto character = static_cast<int32_t>(next_character(text, at));
    const utf8proc_ssize_t count = utf8proc_decompose_char(character, parts, std::ssize(parts), flags, nullptr);
    require(count >= 0 && count <= std::ssize(parts), "a character decomposes into few");
    characters.insert(characters.end(), parts, parts + count);
  }
  const auto combining_class = [](int32_t character) { return utf8proc_get_property(character)->combining_class; };
  for (auto end = characters.begin(); end != characters.end();) {
    const auto marks = std::find_if(end, characters.end(), combining_class);
    end = std::find_if_not(marks, characters.end(), combining_class);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
  }
  return characters;
}

void append_normalized(std::string& result, std::string_view text, utf8proc_option_t flags) {
  std::vector<int32_t> characters = decompose(text, flags);
  const utf8proc_ssize_t count = utf8proc_normalize_utf32(characters.data(), std::ssize(characters), flags);
  require(count >= 0, "valid text can be composed");
  for (utf8proc_ssize_t i = 0; i < count; ++i) append_character(result, characters[i]);
}

}  // namespace

size_t find_invalid_utf8(std::string_view bytes) {
  for (size_t at = 0; (at = skip_ascii(bytes, at)) < bytes.size();) {
    const Sequence sequence = scan(bytes.substr(at));
    if (!sequence.valid) return at;
    at += sequence.length;
  }
  return std::string_view::npos;
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  for (size_t at = 0; (at = find_invalid_utf8(bytes)) != std::string_view::npos;) {
    text.append(bytes.substr(0, at)).append("\uFFFD");
    bytes.remove_prefix(at + scan(bytes.substr(at)).length);
  }
  text += bytes;
  return text;
}

char32_t next_character(std::string_view text, size_t& at) {
  const auto lead = static_cast<uint8_t>(text[at++]);
  if (lead < 0x80) return lead;
  char32_t character = lead & (lead < 0xE0 ? 0x1F : lead < 0xF0 ? 0x0F : 0x07);
  while (at < text.size() && is_continuation(text[at])) character = character << 6 | (text[at++] & 0x3F);
  return character;
}

char32_t previous_character(std::string_view text, size_t& at) {
  --at;
  while (at > 0 && is_continuation(text[at])) --at;
  size_t begin = at;
  return next_character(text, begin);
}

void append_character(std::string& text, char32_t character) {
  utf8proc_uint8_t bytes[4];
  text.append(bytes, bytes + utf8proc_encode_char(static_cast<int32_t>(character), bytes));
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

bool is_whitespace(char32_t character) {
  return (character >= '\t' && character <= '\r') || character == 0x85 ||
         in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t character) { return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool is_digit(char32_t character) { return in_categories(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_ND); }
bool is_upper(char32_t character) { return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LU); }
bool is_lower(char32_t character) { return in_categories(character, UTF8PROC_CATEGORY_LL, UTF8PROC_CATEGORY_LL); }

bool is_word_character(char32_t character) {
  const bool joiner = character == 0x200C || character == 0x200D;
  return joiner || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         in_categories(character, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC);
}

bool is_printable(char32_t character) {
  return character == ' ' || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

std::string to_lower(std::string_view text) {
  std::string lower;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    append_character(lower, utf8proc_tolower(static_cast<int32_t>(character)));
    if (character == U'İ') lower += "\u0307";  // The only capital whose lower case is two characters.
  }
  return lower;
}

std::string to_upper(std::string_view text) {
  std::string upper;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    if (character == U'ß') {
      upper += "SS";
    } else {
      append_character(upper, utf8proc_toupper(static_cast<int32_t>(character)));
    }
  }
  return upper;
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  int options = UTF8PROC_STABLE;
  options |= form == NormalForm::kNfc || form == NormalForm::kNfkc ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE;
  if (form == NormalForm::kNfkc || form == NormalForm::kNfkd) options |= UTF8PROC_COMPAT;
  // An ASCII character is in every form, and combines with nothing before it. Marks after it may combine with it.
  std::string result;
  for (size_t at = 0; (at = skip_ascii(text, 0)) < text.size();) {
    const size_t begin = at > 0 ? at - 1 : 0;
    while (at < text.size() && !is_ascii(text[at])) ++at;
    result += text.substr(0, begin);
    append_normalized(result, text.substr(begin, at - begin), static_cast<utf8proc_option_t>(options));
    text.remove_prefix(at);
  }
  result += text;
  return result;
}

}  // namespace preftune::text
