#include "text/jinja/strings.h"

#include <algorithm>
#include <cstring>

#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace preftune::text::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

std::string reversed(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  for (size_t end = text.size(), begin = end; end > 0; end = begin) {
    previous_character(text, begin);
    result += text.substr(begin, end - begin);
  }
  return result;
}

bool is_line_break(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

List split_at_spaces(std::string_view text, int64_t limit) {
  List parts;
  for (text = trim_front(text, is_space); !text.empty(); text = trim_front(text, is_space)) {
    const bool last = std::ssize(parts) == limit;
    const size_t length = text.size() - trim_front(text, [&](char32_t c) { return last || !is_space(c); }).size();
    parts.emplace_back(text.substr(0, length));
    text.remove_prefix(length);
  }
  return parts;
}

}  // namespace

void append(std::string& out, std::string_view text) {
  spend(text.size() + 1, 2);  // A growing string holds up to twice its size.
  out += text;
}

std::string repeat(std::string_view text, int64_t times) {
  std::string result;
  if (text.empty() || times <= 0) return result;
  spend(times, 2 * text.size());
  result.reserve(text.size() * times);
  for (int64_t i = 0; i < times; ++i) result += text;
  return result;
}

bool is_space(char32_t character) { return is_whitespace(character) || (character >= 0x1C && character <= 0x1F); }

size_t find_first(std::string_view text, std::string_view part, size_t from) {
  if (from + part.size() > text.size()) return kNotFound;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? kNotFound : static_cast<const char*>(found) - text.data();
}

size_t find_last(std::string_view text, std::string_view part) {
  const size_t at = find_first(reversed(text), reversed(part));
  return at == kNotFound ? at : text.size() - at - part.size();
}

std::string_view strip(std::string_view text, const Value& characters, bool left, bool right) {
  const auto matches = [&](char32_t character) {
    if (characters.is_absent()) return is_space(character);
    std::string spelled;
    append_character(spelled, character);
    return characters.string().find(spelled) != kNotFound;
  };
  if (left) text = trim_front(text, matches);
  return right ? trim_back(text, matches) : text;
}

List split(std::string_view text, const Value& separator, int64_t limit) {
  if (separator.is_absent()) return split_at_spaces(text, limit);
  const std::string& mark = separator.string();
  if (mark.empty()) throw InputError("cannot split at an empty separator");
  List parts;
  for (size_t at = 0; std::ssize(parts) != limit && (at = find_first(text, mark)) != kNotFound;) {
    parts.emplace_back(text.substr(0, at));
    text.remove_prefix(at + mark.size());
  }
  parts.emplace_back(text);
  return parts;
}

List split_from_right(std::string_view text, const Value& separator, int64_t limit) {
  List parts = split(reversed(text), separator.is_absent() ? separator : reversed(separator.string()), limit);
  for (Value& part : parts) part = reversed(part.string());
  std::ranges::reverse(parts);
  return parts;
}

List split_lines(std::string_view text, bool keep_ends) {
  List lines;
  while (!text.empty()) {
    const size_t length = text.size() - trim_front(text, [](char32_t c) { return !is_line_break(c); }).size();
    size_t end = length + (text.substr(length).starts_with("\r\n") ? 1 : 0);
    if (end < text.size()) next_character(text, end);
    lines.emplace_back(text.substr(0, keep_ends ? end : length));
    text.remove_prefix(end);
  }
  return lines;
}

std::string replace(std::string_view text, std::string_view from, std::string_view to, int64_t limit) {
  std::string result;
  size_t done = 0;
  for (size_t at = find_first(text, from); at != kNotFound && limit != 0; limit -= limit > 0 ? 1 : 0) {
    append(result, text.substr(done, at - done));
    append(result, to);
    done = at += from.size();
    if (at == text.size()) break;
    if (from.empty()) next_character(text, at);
    at = find_first(text, from, at);
  }
  append(result, text.substr(done));
  return result;
}

std::string capitalize(std::string_view text) {
  size_t first = 0;
  if (!text.empty()) next_character(text, first);
  return to_upper(text.substr(0, first)) + to_lower(text.substr(first));
}

std::string capitalize_words(std::string_view text, bool (*in_word)(char32_t)) {
  std::string result;
  while (!text.empty()) {
    const std::string_view gap = trim_front(text, in_word);
    const std::string_view rest = trim_front(gap, [&](char32_t c) { return !in_word(c); });
    append(result, capitalize(text.substr(0, text.size() - gap.size())));
    append(result, gap.substr(0, gap.size() - rest.size()));
    text = rest;
  }
  return result;
}

std::string pad(std::string_view text, int64_t width, char align, std::string_view fill) {
  const auto length = static_cast<int64_t>(count_characters(text));
  const int64_t margin = std::max(width, length) - length;
  // Python's str.center puts an odd character on the left if the width is odd too.
  const int64_t left = align == '<' ? 0 : align == '>' ? margin : margin / 2 + (margin & width & 1);
  return repeat(fill, left).append(text).append(repeat(fill, margin - left));
}

std::string escape_html(std::string_view text) {
  std::string result = replace(text, "&", "&amp;", -1);
  for (const auto& [from, to] : {std::pair{"<", "&lt;"}, {">", "&gt;"}, {"\"", "&#34;"}, {"'", "&#39;"}}) {
    result = replace(result, from, to, -1);
  }
  return result;
}

}  // namespace preftune::text::jinja
