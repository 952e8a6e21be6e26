#include "cli/option_value.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "base/ascii.h"
#include "base/number_text.h"

namespace preftune::cli {
namespace {

// Counts must fit the 32 bits of token positions and MPI's arguments; a seed need only be exact in a double.
constexpr double kLargestInteger = 0x1p53;

bool in_range(ValueKind kind, double value) {
  const bool whole = value == std::floor(value) && std::abs(value) < kLargestInteger;
  switch (kind) {
    case ValueKind::kInteger:
      return whole;
    case ValueKind::kCount:
      return whole && value >= 0;
    case ValueKind::kSize:
      return whole && value >= 1 && value <= kLargestSize;
    case ValueKind::kNonNegative:
      return value >= 0 && value <= kLargestSize;
    case ValueKind::kPositive:
      return value > 0 && value <= kLargestSize;
    case ValueKind::kBelowOne:
      return value >= 0 && value < 1;
    case ValueKind::kShare:
      return value > 0 && value <= 1;
    case ValueKind::kSteps:
      return value > 0 && (whole || value < 1);
    case ValueKind::kStepsOrZero:
      return value >= 0 && (whole || value < 1);
    default:
      return false;
  }
}

std::string without_list_marks(std::string text) {
  const std::string_view marks = text.starts_with('[') && text.ends_with(']') ? ",[]'\"" : ",";
  std::ranges::replace_if(text, [&](char letter) { return marks.find(letter) != std::string::npos; }, ' ');
  return text;
}

// Its commas and brackets are not those of a list.
bool is_regular_expression(const Option& option, const std::string& value) {
  return option.name == "lora_target_modules" && value.find_first_of("*+?|({\\") != std::string::npos &&
         !value.starts_with("['") && !value.starts_with("[\"");
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const bool hexadecimal = text.starts_with("0x");
  std::string digits(text.substr(hexadecimal ? 2 : 0));
  if (!digits.starts_with('_')) std::erase(digits, '_');
  const std::optional<double> value =
      exact_number<double>(digits, hexadecimal ? std::chars_format::hex : std::chars_format::general);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::vector<std::string> split_list(std::string text) { return split_words(without_list_marks(std::move(text))); }

std::optional<double> parse_bytes(std::string_view text) {
  static const std::map<std::string_view, double> units{{"b", 1},        {"kib", 0x1p10}, {"mib", 0x1p20},
                                                        {"gib", 0x1p30}, {"tib", 0x1p40}, {"kb", 1e3},
                                                        {"mb", 1e6},     {"gb", 1e9},     {"tb", 1e12}};
  const size_t unit = text.find_last_not_of("bikmgt") + 1;
  const std::string_view digits = text.substr(0, unit);
  const std::optional<double> number = parse_number(digits.substr(0, digits.find_last_not_of(' ') + 1));
  const auto factor = units.find(text.substr(unit));
  // A bare number is bytes, unless it is so small that a unit must have been forgotten.
  if (number && unit == text.size() && *number >= 0x1p16) return number;
  if (!number || factor == units.end()) return std::nullopt;
  return *number * factor->second;
}

std::optional<std::string> accepted_value(const Option& option, const std::string& value) {
  if (option.kind == ValueKind::kText || option.kind == ValueKind::kTree) return value;
  if (option.kind == ValueKind::kList) return is_regular_expression(option, value) ? value : without_list_marks(value);
  std::string word = lower_case(value);
  const auto is_among = [&](std::string_view words) { return std::ranges::count(split_words(words), word) > 0; };
  if (is_among(option.words)) return word;
  if (option.kind == ValueKind::kBytes) {
    const std::optional<double> bytes = parse_bytes(word);
    return bytes && *bytes >= 1 && *bytes < kLargestInteger ? std::optional(value) : std::nullopt;
  }
  if (option.kind == ValueKind::kBoolean || option.kind == ValueKind::kWord) {
    if (is_among("true yes on 1")) word = "true";
    if (is_among("false no off 0")) word = "false";
    if (is_among(option.kind == ValueKind::kBoolean ? "true false" : option.words)) return word;
    // A YAML writer turns the word `no` into `false`.
    word = word == "false" ? "no" : "";
    return is_among(option.words) ? std::optional(word) : std::nullopt;
  }
  const std::optional<double> number = parse_number(value);
  return number && in_range(option.kind, *number) ? std::optional(value) : std::nullopt;
}

std::string describe_values(const Option& option) {
  static const std::map<ValueKind, std::string> kinds{
      {ValueKind::kText, "text"},
      {ValueKind::kList, "a list"},
      {ValueKind::kTree, "a map or a list, as in YAML"},
      {ValueKind::kBoolean, "true or false"},
      {ValueKind::kInteger, "a whole number"},
      {ValueKind::kCount, "a whole number from 0"},
      {ValueKind::kSize, "a whole number from 1"},
      {ValueKind::kNonNegative, "a number from 0"},
      {ValueKind::kPositive, "a number above 0"},
      {ValueKind::kBelowOne, "a number from 0 and below 1"},
      {ValueKind::kShare, "a number above 0 and up to 1"},
      {ValueKind::kSteps, "a whole number from 1, or a share between 0 and 1"},
      {ValueKind::kBytes, "a size with its unit, such as 24GiB or 80GB"},
      {ValueKind::kStepsOrZero, "a whole number from 0, or a share between 0 and 1"},
  };
  std::vector<std::string> choices = split_words(option.words);
  if (kinds.contains(option.kind)) choices.push_back(kinds.at(option.kind));
  std::string text = choices.front();
  for (size_t i = 1; i < choices.size(); ++i) text += (i + 1 == choices.size() ? " or " : ", ") + choices[i];
  return text;
}

}  // namespace preftune::cli
