#include "app/options.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <numeric>
#include <sstream>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"

namespace preftune {
namespace {

// Counts must fit the 32 bits of token positions and MPI's arguments; a seed need only be exact in a double.
constexpr double kLargestSize = std::numeric_limits<int32_t>::max();
constexpr double kLargestInteger = 0x1p53;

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

// The value as it is kept, or nothing if the option does not take it.
std::optional<std::string> accepted(const Option& option, const std::string& value) {
  if (option.kind == ValueKind::kText || option.kind == ValueKind::kTree) return value;
  std::string word = value;
  if (option.kind == ValueKind::kList) {
    // A flag may hold a list as Python writes it.
    const std::string_view marks = word.starts_with('[') && word.ends_with(']') ? ",[]'\"" : ",";
    std::ranges::replace_if(word, [&](char letter) { return marks.find(letter) != std::string::npos; }, ' ');
    return word;
  }
  word = lower_case(word);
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

bool is_spelt(const Option& option, std::string_view name) {
  return option.name == name || (option.spellings.find(name) != std::string::npos &&
                                 std::ranges::count(split_words(option.spellings), name) > 0);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  const bool hexadecimal = text.starts_with("0x");
  std::string digits(text.substr(hexadecimal ? 2 : 0));
  if (!digits.starts_with('_')) std::erase(digits, '_');
  double value = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, failure] =
      std::from_chars(digits.data(), last, value, hexadecimal ? std::chars_format::hex : std::chars_format::general);
  if (failure != std::errc() || end != last || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::vector<std::string> split_words(std::string_view words) {
  std::istringstream stream{std::string(words)};
  std::vector<std::string> result;
  for (std::string word; stream >> word;) result.push_back(word);
  return result;
}

std::vector<std::pair<std::string, std::string>> objectives_of(const Option& option) {
  std::vector<std::pair<std::string, std::string>> entries;
  for (const std::string& word : split_words(option.objectives)) {
    const size_t sign = word.find('=');
    entries.emplace_back(word.substr(0, sign), sign == std::string::npos ? "" : word.substr(sign + 1));
  }
  return entries;
}

std::string describe_values(const Option& option) {
  static const std::map<ValueKind, std::string> kinds{
      {ValueKind::kText, "text"},
      {ValueKind::kList, "a list of names"},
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

std::optional<std::string> nearest_name(std::string_view word, const std::vector<std::string>& names) {
  constexpr size_t kLongestName = 200;
  if (word.size() > kLongestName) return std::nullopt;
  const auto distance = [&](const std::string& name) { return edit_distance(word, name); };
  const auto nearest = std::ranges::min_element(names, {}, distance);
  if (nearest == names.end() || distance(*nearest) > std::max<size_t>(2, word.size() / 3)) return std::nullopt;
  return *nearest;
}

const Option* option_named(std::string_view key, Command command) {
  std::string name(key);
  std::ranges::replace(name, '-', '_');
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      if ((option.commands & command) != 0 && is_spelt(option, name)) return &option;
    }
  }
  return nullptr;
}

void refuse_key(Command command, std::string_view key, std::string_view origin,
                const std::vector<std::string>& other_keys) {
  std::string name(key);
  std::ranges::replace(name, '-', '_');
  std::vector<std::string> known;
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      if ((option.commands & command) != 0) {
        for (const std::string& spelling : split_words(fmt::format("{} {}", option.name, option.spellings)))
          known.push_back(spelling);
      } else if (is_spelt(option, name)) {
        throw InputError("{}: \"{}\" is an option of another command. Remove it.", origin, key);
      }
    }
  }
  known.insert(known.end(), other_keys.begin(), other_keys.end());
  const std::optional<std::string> nearest = nearest_name(lower_case(name), known);
  throw InputError("{}: unknown option \"{}\". {}", origin, key,
                   nearest ? fmt::format("Did you mean {}?", *nearest) : "Remove it; --help lists the options.");
}

const Option& Options::find(std::string_view key, std::string_view origin) const {
  const Option* option = option_named(key, command_);
  if (option == nullptr) refuse_key(command_, key, origin);
  return *option;
}

void Options::set(std::string_view key, const std::string& value, const std::string& origin) {
  const Option& option = find(key, origin);
  const std::optional<std::string> text = accepted(option, value);
  if (!text) throw InputError("{}: {} is \"{}\", but must be {}.", origin, key, value, describe_values(option));
  values_[std::string(option.name)] = {*text, origin};
}

std::string Options::text(std::string_view name) const {
  if (const auto value = values_.find(name); value != values_.end()) return value->second.text;
  for (const OptionGroup& group : option_groups()) {
    const auto option = std::ranges::find(group.options, name, &Option::name);
    if (option != group.options.end()) return fallback(*option);
  }
  throw Error("internal error: the option {} is not declared", name);
}

std::string Options::required(std::string_view name) const {
  std::string value = text(name);
  if (!value.empty()) return value;
  const Option& option = find(name, "");
  throw InputError("{} is missing. Give it in the recipe or as --{}{}.", name, name,
                   option.words.empty() ? "" : ": " + describe_values(option));
}

bool Options::changed(std::string_view name) const { return given(name) && text(name) != fallback(find(name, "")); }

std::string Options::fallback(const Option& option) const {
  for (const auto& [objective, value] : objectives_of(option)) {
    if (!value.empty() && objective == text("objective")) return value;
  }
  return std::string(option.fallback);
}

bool Options::applies(const Option& option) const {
  if (option.objectives.empty() || !given("objective")) return true;
  return std::ranges::any_of(objectives_of(option),
                             [&](const auto& entry) { return entry.first == "*" || entry.first == text("objective"); });
}

void Options::refuse_those_of_other_objectives() const {
  for (const auto& [name, value] : values_) {
    const Option& option = find(name, "");
    // Other trainers write out every key, and "0.0" is no change from "0".
    const std::optional<double> number = parse_number(value.text);
    if (applies(option) || !changed(name) || (number && number == parse_number(option.fallback))) continue;
    std::string users;
    for (const auto& entry : objectives_of(option)) users += (users.empty() ? "" : ", ") + entry.first;
    refuse(name,
           fmt::format("but the objective {} does not use it (it is for {}). Remove it.", text("objective"), users));
  }
}

double Options::number(std::string_view name) const { return parse_number(text(name)).value(); }

int64_t Options::bytes(std::string_view name) const {
  return std::llround(parse_bytes(lower_case(text(name))).value());
}

std::optional<int64_t> Options::integer_unless_auto(std::string_view name) const {
  return text(name) == "auto" ? std::nullopt : std::optional(integer(name));
}

Entry Options::entry(std::string_view name) const {
  Entry entry{YamlValue::scalar(text(name))};
  if (const auto value = values_.find(name); value != values_.end()) {
    const ValueKind kind = find(name, "").kind;
    if (kind == ValueKind::kTree) entry = {parse_yaml(entry.text, value->second.origin)};
    if (kind == ValueKind::kList) {
      entry.kind = YamlValue::Kind::kList;
      for (const std::string& word : split_words(entry.text)) entry.items.push_back(YamlValue::scalar(word));
    }
    entry.origin = value->second.origin;
  }
  if (entry.is_empty()) entry.kind = YamlValue::Kind::kNull;
  entry.key = name;
  return entry;
}

void Options::refuse(std::string_view name, std::string_view why) const {
  const auto value = values_.find(name);
  throw InputError("{}{} is {}, {}", value == values_.end() ? "" : value->second.origin + ": ", name, text(name), why);
}

}  // namespace preftune
