#include "cli/entry.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "base/ascii.h"
#include "base/error.h"
#include "cli/options.h"

namespace preftune::cli {

std::string Entry::word() const {
  std::string word = lower_case(single(*this).text);
  if (word == "yes" || word == "on") return "true";
  return word == "no" || word == "off" ? "false" : word;
}

bool Entry::is_any_of(std::string_view words) const {
  if (is_empty()) return true;
  const std::string own = word();
  const std::optional<double> number = parse_number(own);
  return std::ranges::any_of(split_words(words), [&](const std::string& other) {
    if (number && (other == "true" || other == "false")) return *number == (other == "true" ? 1 : 0);
    return number ? number == parse_number(other) : is_listed(other, own);
  });
}

double Entry::positive_number() const {
  const std::optional<double> number = parse_number(word());
  if (!number || *number <= 0) refuse("but must be a number above 0.");
  return *number;
}

std::map<std::string, std::string> Entry::names() const {
  if (!is_empty() &&
      (!is_map() || !std::ranges::all_of(items, [](const YamlValue& item) { return item.items.empty(); })))
    refuse("but must give one text for each name, like {a: b, c: d}.");
  std::map<std::string, std::string> names;
  for (const YamlValue& item : items) {
    if (!item.is_null()) names[item.key] = item.text;
  }
  return names;
}

YamlValue Entry::tree() const {
  if (!is_scalar()) return *this;
  if (text.starts_with('{') || text.starts_with('[')) return parse_yaml(text, origin);
  if (text.find('=') == std::string::npos) return *this;
  YamlValue map{.origin = origin};
  std::istringstream pairs(text);
  for (std::string pair; std::getline(pairs >> std::ws, pair, ',');) {
    const size_t sign = pair.find('=');
    if (sign == std::string::npos) refuse("but must be like a=b,c=d, or like {a: b, c: d}.");
    map.put(pair.substr(0, sign), {.kind = Kind::kScalar, .text = pair.substr(sign + 1), .origin = origin});
  }
  return map;
}

void Entry::refuse(std::string_view why) const {
  constexpr size_t kLongestQuoted = 60;
  const std::string shown = shown_value(key, is_scalar() ? text : flow_text());
  throw InputError("{}: {} is {}, {}", origin, key.empty() ? "an entry" : key,
                   shown.size() > kLongestQuoted || is_empty() ? "set" : shown, why);
}

void Entry::refuse_feature(std::string_view feature) const {
  refuse(fmt::format("but preftune lacks {}. Remove the key to train without it, for another result.", feature));
}

const YamlValue& single(const YamlValue& value) {
  return value.is_list() && value.items.size() == 1 ? value.items.front() : value;
}

std::vector<std::string> list_items(const YamlValue& value) {
  std::vector<std::string> words;
  for (const YamlValue& item : value.as_list()) std::ranges::move(split_list(item.text), std::back_inserter(words));
  return words;
}

bool is_listed(std::string_view list, std::string_view word) {
  return std::ranges::any_of(split_words(list), [&](std::string_view listed) {
    return listed.ends_with('*') ? word.starts_with(listed.substr(0, listed.size() - 1)) : listed == word;
  });
}

}  // namespace preftune::cli
