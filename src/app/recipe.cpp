#include "app/recipe.h"

#include <yaml-cpp/yaml.h>

#include "base/error.h"
#include "base/files.h"

namespace preftune {
namespace {

YAML::Node load(const std::filesystem::path& file) {
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(read_file(file));
  } catch (const YAML::Exception& failure) {
    throw InputError("{}, line {}: this is not valid YAML ({}).", file.string(), failure.mark.line + 1, failure.msg);
  }
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  if (documents.empty()) return YAML::Node(YAML::NodeType::Map);
  if (documents.size() > 1 || !documents[0].IsMap()) {
    throw InputError("{}: a recipe is one YAML document of `key: value` lines.", file.string());
  }
  return documents[0];
}

// transformers keeps the schedule's own keys one level down.
std::vector<std::pair<YAML::Node, YAML::Node>> entries_of(const YAML::Node& recipe) {
  std::vector<std::pair<YAML::Node, YAML::Node>> entries;
  for (const auto& entry : recipe) {
    if (entry.first.Scalar() == "lr_scheduler_kwargs" && (entry.second.IsMap() || entry.second.IsNull())) {
      for (const auto& inner : entry.second) entries.emplace_back(inner.first, inner.second);
    } else {
      entries.emplace_back(entry.first, entry.second);
    }
  }
  return entries;
}

}  // namespace

void read_recipe(const std::filesystem::path& file, Options& options) {
  std::map<std::string_view, int> line_of;
  for (const auto& entry : entries_of(load(file))) {
    const int line = entry.first.Mark().line + 1;
    const std::string origin = fmt::format("{}, line {}", file.string(), line);
    const std::string& key = entry.first.Scalar();
    const Option& option = options.find(key, origin);
    if (const auto [earlier, is_new] = line_of.emplace(option.name, line); !is_new) {
      throw InputError("{}: {} is already set on line {}. Keep one of the two.", origin, option.name, earlier->second);
    }
    if (option.kind == ValueKind::kList && entry.second.IsSequence()) {
      std::string words;
      for (const YAML::Node& item : entry.second) {
        if (!item.IsScalar()) throw InputError("{}: {} must be {}.", origin, key, describe_values(option));
        words += (words.empty() ? "" : " ") + item.Scalar();
      }
      options.set(key, words, origin);
      continue;
    }
    // TRL writes some single values, such as loss_type, as lists.
    const YAML::Node value = entry.second.IsSequence() && entry.second.size() == 1 ? entry.second[0] : entry.second;
    if (value.IsNull()) continue;
    if (!value.IsScalar()) throw InputError("{}: {} takes one value: {}.", origin, key, describe_values(option));
    options.set(key, value.Scalar(), origin);
  }
}

std::string recipe_text(const Options& options) {
  YAML::Emitter yaml;
  yaml << YAML::BeginMap;
  for (const OptionGroup& group : option_groups()) {
    for (const Option& option : group.options) {
      const std::string value = options.text(option.name);
      if ((option.commands & options.command()) == 0 || value.empty() || !options.applies(option)) continue;
      yaml << YAML::Key << std::string(option.name) << YAML::Value;
      // Quotes keep other readers from taking a path for a number, or the word `no` for false.
      if (option.kind == ValueKind::kText || value == "no") yaml << YAML::DoubleQuoted;
      if (option.kind == ValueKind::kList) {
        yaml << YAML::Flow << split_words(value);
      } else {
        yaml << value;
      }
    }
  }
  yaml << YAML::EndMap;
  return std::string(yaml.c_str()) + "\n";
}

}  // namespace preftune
