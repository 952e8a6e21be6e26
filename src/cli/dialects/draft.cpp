#include "cli/dialects/draft.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/home_folder.h"
#include "base/log.h"
#include "cli/option_paths.h"

namespace preftune::cli {
namespace {

std::pair<bool, Force> rank_of(const Entry& source, Force force) {
  return {source.is_flag && force != Force::kDefault, force};
}

std::string text_for(const Option& option, const YamlValue& value, const Entry& source) {
  if (option.kind == ValueKind::kTree) return value.is_empty() ? "" : value.flow_text();
  if (option.kind == ValueKind::kList && value.is_list()) {
    std::string words;
    for (const YamlValue& item : value.items) {
      if (!item.is_scalar()) source.refuse(fmt::format("but must be {}.", describe_values(option)));
      words += (words.empty() ? "" : " ") + item.text;
    }
    return words;
  }
  if (!single(value).is_scalar()) source.refuse(fmt::format("but takes one value: {}.", describe_values(option)));
  return single(value).text;
}

}  // namespace

const Entry& Draft::entry(std::string_view key) const {
  static const Entry missing;
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  return found == entries_.end() ? missing : *found;
}

void Draft::set(const Entry& source, std::string_view option, YamlValue value, Force force) {
  const auto [place, is_new] = settings_.try_emplace(std::string(option));
  const Setting& held = place->second;
  if (!is_new && rank_of(held.source, held.force) > rank_of(source, force)) return;
  if (!source.is_flag && force == Force::kStated && held.force == force) {
    throw InputError("{}: {} is already set on line {} (as {}). Keep one of the two.", source.origin, source.key,
                     held.source.line, held.source.key);
  }
  // A list is split at spaces, which a home folder may have. So its items are expanded only once they are read.
  if (option != "dataset_data_files") value = with_paths_changed(option, std::move(value), expand_home);
  place->second = {std::move(value), source, force};
}

void Draft::set(const Entry& source, std::string_view option, std::string text, Force force) {
  set(source, option, text.empty() ? YamlValue{} : YamlValue::scalar(std::move(text)), force);
}

void Draft::set_all(const Entry& source, std::string_view assignments, Force force) {
  for (const std::string& assignment : split_words(assignments)) {
    const size_t sign = assignment.find('=');
    set(source, assignment.substr(0, sign), assignment.substr(sign + 1), force);
  }
}

const YamlValue& Draft::value(std::string_view option) const {
  static const YamlValue unset;
  const auto setting = settings_.find(option);
  return setting == settings_.end() ? unset : setting->second.value;
}

bool Draft::by_flag(std::string_view option) const {
  const auto setting = settings_.find(option);
  return has(option) && rank_of(setting->second.source, setting->second.force).first;
}

bool Draft::changes(std::string_view option) const {
  return !Entry{value(option)}.is_any_of(option_named(option, command_)->fallback);
}

double Draft::number(std::string_view option) const {
  Options one(command_);
  if (has(option)) copy_to(one, std::string(option));
  return one.number(option);
}

void Draft::replace(std::string_view option, YamlValue value) {
  settings_.at(std::string(option)).value = std::move(value);
}

std::string Draft::drop(std::string_view options) {
  std::vector<std::string> keys;
  for (const std::string& option : split_words(options)) {
    if (!by_recipe(option)) continue;
    const Setting& setting = settings_.at(option);
    if (setting.force != Force::kDefault && changes(option) && std::ranges::count(keys, setting.source.key) == 0)
      keys.push_back(setting.source.key);
    settings_.erase(option);
  }
  return fmt::format("{}", fmt::join(keys, ", "));
}

void Draft::list_as_unused(const std::string& keys) {
  if (!keys.empty() && std::ranges::count(unused_, keys) == 0) unused_.push_back(keys);
}

void Draft::announce() const {
  for (const std::string& text : notes_) log_info("recipe     {}", text);
  if (!unused_.empty()) log_info("recipe     unused here: {}", fmt::join(unused_, ", "));
}

void Draft::copy_to(Options& options, const std::string& name) const {
  const auto& [value, source, force] = settings_.at(name);
  const Option& option = options.find(name, source.origin);
  if (option_named(source.key, command_) == &option) {
    options.set(source.key, text_for(option, value, source), source.origin);
  } else {
    options.set(name, text_for(option, value, source), fmt::format("{} ({})", source.origin, source.key));
  }
}

Options Draft::options() const {
  Options options(command_);
  for (const auto& setting : settings_) {
    if (has(setting.first)) faults_.attempt([&] { copy_to(options, setting.first); });
  }
  return options;
}

}  // namespace preftune::cli
