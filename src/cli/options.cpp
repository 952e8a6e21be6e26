#include "cli/options.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "base/secrets.h"
#include "cli/faults.h"

namespace preftune::cli {
namespace {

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

std::vector<std::pair<std::string, std::string>> objectives_of(const Option& option) {
  std::vector<std::pair<std::string, std::string>> entries;
  for (const std::string& word : split_words(option.objectives)) {
    const size_t sign = word.find('=');
    entries.emplace_back(word.substr(0, sign), sign == std::string::npos ? "" : word.substr(sign + 1));
  }
  return entries;
}

std::string users_of(const Option& option) {
  std::string users;
  for (const auto& entry : objectives_of(option)) users += (users.empty() ? "" : ", ") + entry.first;
  return users;
}

bool is_used_by(const Option& option, std::string_view objective) {
  const auto names_it = [&](const auto& entry) { return entry.first == "*" || entry.first == objective; };
  return option.objectives.empty() || std::ranges::any_of(objectives_of(option), names_it);
}

std::optional<std::string> nearest_name(std::string_view word, const std::vector<std::string>& names) {
  constexpr size_t kLongestName = 200;
  if (word.size() > kLongestName) return std::nullopt;
  const auto distance = [&](const std::string& name) { return edit_distance(word, name); };
  const auto nearest = std::ranges::min_element(names, {}, distance);
  if (nearest == names.end() || distance(*nearest) > std::max<size_t>(2, word.size() / 3)) return std::nullopt;
  return *nearest;
}

std::string shown_value(std::string_view key, const std::string& value) {
  return key.ends_with("_command") || key == "python" ? without_secrets(value) : value;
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
  const std::optional<std::string> text = accepted_value(option, value);
  if (!text) {
    const bool is_too_large =
        parse_number(value) > kLargestSize && accepted_value(option, std::to_string(kLargestSize));
    throw InputError("{}: {} is \"{}\", but must be {}{}.", origin, key, value, describe_values(option),
                     is_too_large ? fmt::format(", up to {}", kLargestSize) : "");
  }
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

std::string Options::shown(std::string_view name) const { return shown_value(name, text(name)); }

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
  return !given("objective") || is_used_by(option, text("objective"));
}

void Options::refuse_those_of_other_objectives() const {
  Faults faults;
  for (const auto& [name, value] : values_) {
    const Option& option = find(name, "");
    // Other trainers write out every key, and "0.0" is no change from "0".
    const std::optional<double> number = parse_number(value.text);
    if (applies(option) || !changed(name) || (number && number == parse_number(option.fallback))) continue;
    faults.attempt([&] {
      refuse(option.name, fmt::format("but the objective {} does not use it (it is for {}). Remove it.",
                                      text("objective"), users_of(option)));
    });
  }
  faults.raise();
}

double Options::number(std::string_view name) const { return parse_number(text(name)).value(); }

int64_t Options::bytes(std::string_view name) const {
  return std::llround(parse_bytes(lower_case(text(name))).value());
}

std::optional<int64_t> Options::integer_unless_auto(std::string_view name) const {
  return text(name) == "auto" ? std::nullopt : std::optional(integer(name));
}

std::optional<DType> Options::dtype_unless_auto(std::string_view name) const {
  return text(name) == "auto" ? std::nullopt : std::optional(dtype_named(text(name)));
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
  throw InputError("{}{} is {}, {}", value == values_.end() ? "" : value->second.origin + ": ", name, shown(name), why);
}

}  // namespace preftune::cli
