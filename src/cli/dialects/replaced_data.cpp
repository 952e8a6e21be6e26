#include "cli/dialects/replaced_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/home_folder.h"
#include "base/paths.h"
#include "cli/source_options.h"
#include "data/files/data_folder.h"
#include "data/files/record_files.h"
#include "data/files/sources.h"

namespace preftune::cli {
namespace {

namespace fs = std::filesystem;

// A flag such as --dataset_config holds for every entry.
void let_flags_win(Draft& draft) {
  if (!draft.by_recipe("datasets")) return;
  YamlValue sources = draft.value("datasets");
  for (const std::string& key : split_words(kSourceKeys)) {
    if (!draft.by_flag(key == "split" ? "dataset_train_split" : "dataset_" + key)) continue;
    for (YamlValue& source : sources.items) source.erase(key);
  }
  draft.replace("datasets", sources);
}

class Replacement {
 public:
  explicit Replacement(Draft& draft) : draft_(draft), name_(draft.value("dataset_name").text) {}

  void settle(bool is_foreign) {
    if (draft_.has("datasets")) inherit_from_sources();
    if (!is_folder(name_) || !is_here(fs::path(name_) / draft_.value("dataset_config").text)) drop("dataset_config");
    drop("dataset_revision dataset_data_files");
    if (!is_here(draft_.value("eval_dataset_name").text) && is_foreign) drop("eval_dataset_name");
    // A count of rows was chosen for the recipe's data.
    if (is_foreign && draft_.number("eval_fraction") >= 1) drop("eval_fraction");
    // What a data set on the hub holds is not known without the network.
    if (is_here(name_) || data::is_glob(name_)) {
      if (!has_split_for("dataset_train_split")) drop("dataset_train_split");
      if (!draft_.has("eval_dataset_name") && !draft_.has("eval_datasets") && !has_split_for("dataset_test_split"))
        drop("dataset_test_split");
    }
    if (draft_.command() != kPlan && !mapping_suits()) {
      drop("dataset_select_columns dataset_columns dataset_formats");
      draft_.note(fmt::format("{} lacks the columns that the recipe maps, so its own are detected", name_));
    }
    if (!dropped_.empty())
      draft_.note(fmt::format("ignoring {}: {} takes the place of the recipe's data", dropped_, name_));
  }

 private:
  void drop(std::string_view options) {
    for (const std::string& option : split_words(options)) {
      const std::string key = draft_.drop(option);
      if ((dropped_ + ",").find(key + ",") == std::string::npos) dropped_ += (dropped_.empty() ? "" : ", ") + key;
    }
  }

  // The new data may be a copy of the first source.
  void inherit_from_sources() {
    const Draft::Setting sources = draft_.settings().at("datasets");
    const YamlValue first = sources.value.items.empty() ? YamlValue{} : sources.value.items.front();
    for (const YamlValue& item : first.items) {
      if (is_listed("path weight", item.key) || item.is_empty()) continue;
      draft_.set(sources.source, item.key == "split" ? "dataset_train_split" : "dataset_" + item.key, item,
                 Force::kOverriding);
    }
    drop("datasets");
    const auto stays = [&](const YamlValue& source) {
      const std::string& path = source["path"].text;
      return is_here(path) && path != first["path"].text;
    };
    if (!std::ranges::all_of(draft_.value("eval_datasets").items, stays) || draft_.value("eval_datasets").is_empty())
      drop("eval_datasets");
  }

  bool has_split_for(const char* option) const {
    const std::string& split = draft_.value(option).text;
    if (split.empty()) return true;
    return data::has_split({.name = name_,
                            .split = split.substr(0, split.find_first_of("[+")),
                            .config = draft_.value("dataset_config").text});
  }

  // Judges by the first row.
  bool mapping_suits() const {
    const auto by_recipe = [&](const std::string& option) { return draft_.by_recipe(option); };
    if (std::ranges::none_of(split_words("dataset_select_columns dataset_columns dataset_formats"), by_recipe))
      return true;
    if (!is_plain_file(name_) && !is_folder(name_)) return true;
    const data::DatasetSettings settings{.training = training_sources(draft_.options())};
    const std::optional<data::Record> record = data::RecordFiles(settings, data::Part::kTraining).next();
    const auto row = nlohmann::json::parse(record ? record->json : "", nullptr, false);
    if (!row.is_object()) return true;
    const data::ColumnMapping& mapping = settings.training.front().mapping;
    const auto is_present = [&](const auto& column) {
      return is_listed("system input", column.first) || row.contains(column.second) ||
             row.contains(column.second.substr(0, column.second.find('.')));
    };
    const auto is_list = [&](const auto& format) { return row.contains(format.first) && row[format.first].is_array(); };
    const auto is_column = [&](const std::string& name) { return row.contains(name); };
    return std::ranges::all_of(mapping.selected, is_column) && std::ranges::all_of(mapping.columns, is_present) &&
           std::ranges::none_of(mapping.formats, is_list);
  }

  Draft& draft_;
  std::string name_;
  std::string dropped_;
};

}  // namespace

bool settle_data(Draft& draft, const WrittenRecipe& recipe) {
  let_flags_win(draft);
  if (!draft.by_flag("dataset_name")) {
    if (!draft.value("datasets").is_empty()) draft.list_as_unused(draft.drop("dataset_name"));
    return false;
  }
  const std::string& name = draft.value("dataset_name").text;
  const std::string written = expand_home(recipe.keys["dataset_name"].text);
  if (written == name || (written.empty() && !recipe.is_foreign && !draft.by_recipe("datasets"))) return false;
  Replacement(draft).settle(recipe.is_foreign);
  return true;
}

}  // namespace preftune::cli
