#include "data/cells.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include "base/ascii.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kDeepestCell = 32;

// Appends, as JSON, the Python string at the start of `text`, and returns what follows it.
std::string_view convert_string(std::string_view text, std::string& json) {
  json += '"';
  size_t at = 1;
  for (; at < text.size() && text[at] != text[0]; ++at) {
    if (text[at] != '\\' || at + 1 == text.size()) {
      json += text[at] == '"' ? std::string_view("\\\"") : text.substr(at, 1);
      continue;
    }
    const char kind = text[++at];
    if (kind == 'U' && at + 8 < text.size()) {
      uint32_t code = 0;
      if (std::from_chars(&text[at + 1], &text[at + 9], code, 16).ptr != &text[at + 9]) return {};
      json += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
      at += 8;
    } else {
      json += kind == '\'' ? "'" : kind == 'x' ? "\\u00" : std::string{'\\', kind};
    }
  }
  if (at == text.size()) return {};
  json += '"';
  return text.substr(at + 1);
}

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
    json += word == "None" ? "null" : word == "True" ? "true" : word == "False" ? "false" : word;
    if (word.ends_with('.')) json += '0';
    text.remove_prefix(word.size());
  }
  return json;
}

Json parse_shallow(std::string_view text) {
  bool deep = false;
  const auto shallow = [&](int depth, Json::parse_event_t, Json&) { return !(deep |= depth > kDeepestCell); };
  Json value = Json::parse(text, shallow, /*allow_exceptions=*/false);
  if (deep || !value.is_structured()) value = nullptr;
  return value;
}

}  // namespace

bool same_word(std::string_view a, std::string_view b) {
  return std::ranges::equal(trimmed(a), trimmed(b), {}, lower_letter, lower_letter);
}

bool is_blank(const Json& value) {
  return value.is_null() || (value.is_string() && trimmed(value.get_ref<const std::string&>()).empty());
}

std::optional<double> number_in(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return std::nullopt;
  std::string text(trimmed(value.get_ref<const std::string&>()));
  if (text.starts_with('+')) text.erase(0, 1);
  if (const size_t comma = text.find(','); comma != std::string::npos) {
    if (text.size() - comma == 4 && text.find_first_of("123456789") < comma) return std::nullopt;
    text[comma] = '.';
  }
  double number = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) return std::nullopt;
  return number;
}

std::optional<bool> truth_in(const Json& value) {
  // Spreadsheets write booleans in their user's language.
  constexpr std::array kTrue{"true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"};
  constexpr std::array kFalse{"false", "no", "falsch", "faux", "falso", "onwaar"};
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_string()) return std::nullopt;
  const auto matches = [&](const char* word) { return same_word(value.get_ref<const std::string&>(), word); };
  if (std::ranges::any_of(kTrue, matches)) return true;
  if (std::ranges::any_of(kFalse, matches)) return false;
  return std::nullopt;
}

std::optional<bool> label_in(const Json& value) {
  if (const std::optional<double> number = number_in(value); number == 0.0 || number == 1.0) return number == 1.0;
  return truth_in(value);
}

Json structure_in(const Json& value) {
  if (!value.is_string()) return nullptr;
  const std::string_view text = trimmed(value.get_ref<const std::string&>());
  if (!(text.starts_with('[') && text.ends_with(']')) && !(text.starts_with('{') && text.ends_with('}'))) {
    return nullptr;
  }
  Json parsed = parse_shallow(text);
  if (parsed.is_null()) parsed = parse_shallow(python_as_json(text));
  return parsed;
}

}  // namespace preftune
