#include "cli/dialects/other_files.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "cli/dialects/translate.h"

namespace preftune::cli {
namespace {

constexpr std::string_view kLlamaFactoryKeys =
    "stage finetuning_type cutoff_len template lora_target lora_rank pref_beta pref_loss";

bool holds_recipe(Command command, const YamlValue& value) {
  return value.is_map() &&
         std::ranges::any_of(value.items, [&](const YamlValue& item) { return takes_key(command, item.key); });
}

void refuse_several_recipes(Command command, const std::filesystem::path& file, const YamlValue& document) {
  std::vector<std::string> names;
  for (const YamlValue& item : document.items) {
    if (document.is_map() && takes_key(command, item.key)) return;
    if (holds_recipe(command, item)) names.push_back(document.is_map() ? item.key : fmt::format("line {}", item.line));
  }
  // Maps with anchors may be there only to be merged.
  if (names.size() < 2 || std::ranges::all_of(document.items, &YamlValue::anchored)) return;
  throw InputError("{}: holds several recipes ({:.200}). Copy the keys of one to the top level of a file of its own.",
                   file.string(), fmt::to_string(fmt::join(names, ", ")));
}

void refuse_llama_factory(const std::filesystem::path& file, const YamlValue& document) {
  std::vector<std::string> keys;
  for (const YamlValue& item : document.items) {
    if (is_listed(kLlamaFactoryKeys, item.key)) keys.push_back(item.key);
  }
  if (keys.size() < 2) return;
  throw InputError(
      "{}: is a recipe for LLaMA-Factory (it has {}), which preftune does not read. Rewrite it with objective for "
      "stage, use_peft for finetuning_type, max_length for cutoff_len, chat_template for template, and the data's path "
      "as dataset_name. `preftune options` lists the rest.",
      file.string(), fmt::join(keys, ", "));
}

}  // namespace

void refuse_other_files(Command command, const std::filesystem::path& file, const YamlValue& document) {
  refuse_several_recipes(command, file, document);
  if (!document.is_null() && !document.is_map())
    throw InputError("{}: a recipe is one YAML document of `key: value` lines.", file.string());
  refuse_llama_factory(file, document);
}

}  // namespace preftune::cli
