#include "data/cells.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "base/ascii.h"
#include "base/number_text.h"
#include "data/python_literal.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kDeepestCell = 32;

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
  const std::optional<double> number = exact_number<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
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

}  // namespace preftune::data
