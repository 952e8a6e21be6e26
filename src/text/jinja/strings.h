// Python's string algorithms on UTF-8, for the lexer, the filters and the methods. What they make counts as work.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace preftune::text::jinja {

void append(std::string& out, std::string_view text);
std::string repeat(std::string_view text, int64_t times);

// As str.isspace, which also takes the four ASCII separators.
bool is_space(char32_t character);

// Byte offsets, or npos, found in linear time.
size_t find_first(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last(std::string_view text, std::string_view part);

// `characters` and `separator` mean whitespace if absent. A negative limit is no limit.
std::string_view strip(std::string_view text, const Value& characters, bool left, bool right);
List split(std::string_view text, const Value& separator, int64_t limit);
List split_from_right(std::string_view text, const Value& separator, int64_t limit);
List split_lines(std::string_view text, bool keep_ends);
std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit);

std::string capitalize(std::string_view text);

// Capitalizes each run of characters for which `in_word` holds.
std::string capitalize_words(std::string_view text, bool (*in_word)(char32_t));

// `align` is '<', '>' or '^'. The width is in characters.
std::string pad(std::string_view text, int64_t width, char align, std::string_view fill = " ");
std::string escape_html(std::string_view text);

}  // namespace preftune::text::jinja
