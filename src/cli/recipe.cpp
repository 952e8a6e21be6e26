#include "cli/recipe.h"

#include <fmt/ranges.h>

#include "base/ascii.h"
#include "base/paths.h"
#include "cli/option_paths.h"
#include "cli/yaml_value.h"
#include "hf/model_card.h"
#include "hub/commits.h"

namespace preftune::cli {
namespace {

constexpr size_t kLongestPublicValue = 2000;

std::string written(const Option& option, const std::string& value) {
  // Quotes keep other readers from taking a path for a number, or the word `no` for false.
  if (option.kind == ValueKind::kText || value == "no") return YamlValue::scalar(value).flow_text();
  if (option.kind != ValueKind::kList) return value;
  std::vector<std::string> words = split_words(value);
  for (std::string& word : words) {
    const bool is_plain =
        lower_case(word).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-") == std::string::npos;
    if (!is_plain) word = YamlValue::scalar(word).flow_text();
  }
  return fmt::format("[{}]", fmt::join(words, ", "));
}

std::string without_folders(const std::string& name) {
  const hub::HubCommits& commits = hub::hub_commits();
  const bool is_template = !is_here(name) && (name.find("{{") != name.npos || name.find("{%") != name.npos);
  if (name.find('/') == name.npos || is_template) return name;
  return hf::ModelCard::Source::named(name, commits.has_used("models/" + name) || commits.has_used("datasets/" + name))
      .name;
}

std::string public_value(const Options& options, const Option& option) {
  const std::string value = options.text(option.name);
  if (option.name.ends_with("_command") || value.size() > kLongestPublicValue) return written(option, "(left out)");
  const Entry whole = options.entry(option.name);
  const std::string shortened = with_paths_changed(option.name, whole, without_folders).flow_text();
  return shortened == whole.flow_text() ? written(option, value) : shortened;
}

}  // namespace

std::string recipe_text(const Options& options) {
  std::string text;
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      const std::string value = options.shown(option.name);
      if ((option.commands & options.command()) == 0 || value.empty() || !options.applies(option)) continue;
      if (is_listed("overwrite_output_dir changed_resume", option.name)) continue;
      if (option.name == "dataset_test_split" && !options.given(option.name))
        continue;  // If named, it is sought further.
      text += fmt::format("{}: {}\n", option.name, written(option, value));
    }
  }
  for (const std::string& repository : hub::hub_commits().used())
    text += fmt::format("# From the hub: {}\n", repository);
  return text;
}

std::string public_recipe_text(const Options& options) {
  std::string text;
  for (const OptionGroup& group : option_groups()) {
    if (is_listed("Hardware Layout Output", group.title)) continue;
    for (const Option& option : group.options) {
      if (!options.changed(option.name) || !options.applies(option) ||
          is_listed("python dataset_cache_dir", option.name))
        continue;
      text += fmt::format("{}: {}\n", option.name, public_value(options, option));
    }
  }
  return text;
}

}  // namespace preftune::cli
