#include "cli/source_options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/error.h"
#include "base/home_folder.h"
#include "base/paths.h"
#include "data/files/data_folder.h"
#include "data/files/slices.h"
#include "data/files/sources.h"

namespace preftune::cli {
namespace {

using enum ValueKind;

constexpr uint16_t kReads = kRecipe | kScore;
constexpr std::string_view kColumns =
    "prompt system input chosen rejected completion label messages text replies scores ranks margin tools";

// clang-format off
constexpr auto kSources = std::to_array<Option>({
    {"dataset_name", kText, "", kReads,
     "A file, a glob, a folder of splits, or a hub name. Training needs this or datasets."},
    {"dataset", kBoolean, "false", kFetch, "The name is that of a data set."},
    {"dataset_config", kText, "", kReads | kFetch, "One of the data set's subsets."},
    {"dataset_revision", kText, "", kReads | kFetch, "The branch, tag or commit of a hub data set."},
    {"dataset_data_files", kList, "", kReads,
     "Files or globs inside the data set, in place of its splits. Its test split then needs eval_dataset_name.", "",
     "data_files"},
    {"dataset_train_split", kText, "train", kReads | kFetch,
     "The split to train on, perhaps sliced or joined: train[:10%], train+validation."},
    {"dataset_test_split", kText, "test", kRecipe | kFetch,
     "The split to hold out. Only test may be missing. A hub data set's test is used once an evaluation is asked for; "
     "those of datasets, only if this key is set."},
    {"datasets", kTree, "", kRecipe,
     "Several data sets, whose rows follow one another. Each has a path, and may have a split, a weight (the share of "
     "its rows to take), and the dataset_ keys of this table without that prefix, except name and the splits."},
    {"eval_dataset_name", kText, "", kRecipe, "An eval set: a file of the same kind, or a data set with the test split.", "",
     "eval_dataset eval_file validation_file"},
    {"eval_datasets", kTree, "", kRecipe, "Several eval sets, written like datasets."},
    {"eval_fraction", kStepsOrZero, "0", kRecipe,
     "Hold out this share of the training rows, or from 1 this many. The seed draws them.", "",
     "val_set_size test_size"},
    {"dataset_select_columns", kList, "", kReads,
     "The only columns that are read. In an entry of datasets, a list under columns says the same."},
    {"dataset_columns", kTree, "", kReads,
     "By our name, the data set's column: prompt=question.text,chosen=good.", "", "column_mapping"},
    {"dataset_formats", kTree, "", kReads,
     "By our name, a text in which {name} stands for a column. prompt_without_input is for rows with no input."},
    {"dataset_roles", kTree, "", kReads, "By the data set's name for a role, ours: client=user."},
    {"dataset_role_field", kText, "", kReads, "What a message calls its role."},
    {"dataset_content_field", kText, "", kReads, "What a message calls its content."},
    {"dataset_as_messages", kBoolean, "false", kReads,
     "Take plain prompts and completions for a user's and an assistant's turns, and so apply the chat template."},
    {"dataset_drop_system_message", kBoolean, "false", kReads, "Leave out the system message that begins a conversation."},
});
// clang-format on

void check_names(const std::map<std::string, std::string>& names, std::string_view allowed, const Entry& entry) {
  for (const auto& name : names) {
    if (!is_listed(allowed, name.first))
      entry.refuse(fmt::format("but \"{}\" is not among {}.", name.first, fmt::join(split_words(allowed), ", ")));
  }
}

// `written` has the keys that the source has of its own.
data::DataSource source_of(const Options& options, const YamlValue& written, const std::string& split_key) {
  const auto at = [&](const std::string& key) -> Entry {
    const std::string name = key == "split" ? split_key : "dataset_" + key;
    if (!written[key].is_null()) return {written[key]};
    return options.entry(name);
  };
  const auto text = [&](const char* key) {
    const Entry entry = at(key);
    if (!entry.items.empty()) entry.refuse("but takes one value.");
    return entry.text;
  };
  const auto is_on = [&](const char* key) {
    const Entry entry = at(key);
    if (!entry.is_any_of("true false")) entry.refuse("but must be true or false.");
    return !entry.is_off();
  };
  data::DataSource source{.name = written["path"].text,
                          .split = text("split"),
                          .split_key = written["split"].is_null() ? split_key : "split",
                          .config = text("config"),
                          .revision = text("revision"),
                          .mapping = {.columns = at("columns").names(), .formats = at("formats").names()}};
  // dataset_data_files are training rows, which an eval set must not inherit.
  const Entry files = split_key == "dataset_train_split" ? at("data_files") : Entry{written["data_files"]};
  for (const YamlValue& file : files.as_list()) source.data_files.push_back(expand_home(file.text));
  if (!written["weight"].is_null()) source.fraction = Entry{written["weight"]}.positive_number();

  data::ColumnMapping& mapping = source.mapping;
  if (const auto format = mapping.formats.extract("prompt_without_input"))
    mapping.prompt_without_input = format.mapped();
  check_names(mapping.columns, kColumns, at("columns"));
  check_names(mapping.formats, kColumns, at("formats"));
  mapping.selected = list_items(at("select_columns"));
  mapping.role_field = text("role_field");
  mapping.content_field = text("content_field");
  mapping.roles = at("roles").names();
  mapping.as_messages = is_on("as_messages");
  mapping.drop_system_message = is_on("drop_system_message");
  return source;
}

data::DataSource named_source(const Options& options, const std::string& name, const std::string& split_key) {
  YamlValue written;
  written.put("path", YamlValue::scalar(name));
  return source_of(options, written, split_key);
}

std::vector<data::DataSource> listed_sources(const Options& options, const char* key, const std::string& split_key) {
  std::vector<data::DataSource> sources;
  const Entry list = options.entry(key);
  sources.reserve(list.items.size());
  for (const YamlValue& written : list.items) sources.push_back(source_of(options, written, split_key));
  return sources;
}

void refuse_split_of_file(const Options& options, std::string_view key, const std::filesystem::path& path) {
  const bool is_slice = options.text(key).find('[') != std::string::npos;
  if (options.changed(key) && !is_slice && is_plain_file(path)) {
    options.refuse(
        key, fmt::format("but {} is a file, which has no splits. Name its folder, or remove the key.", path.string()));
  }
}

// Files that are named one by one are a single split, whatever it is called.
void refuse_training_rows_as_test(const Options& options, const data::DataSource& training) {
  const bool is_one_split = !training.data_files.empty() || (data::is_glob(training.name) && !is_here(training.name)) ||
                            is_plain_file(training.name);
  const auto name_of = [](const std::string& split) { return split.substr(0, split.find('[')); };
  if (!is_one_split || !options.changed("dataset_test_split") ||
      name_of(options.text("dataset_test_split")) == name_of(training.split))
    return;
  options.refuse(
      "dataset_test_split",
      fmt::format("but the files of {} are all one split. Name the eval set with eval_dataset_name.", training.name));
}

constexpr const char* kSplit = "dataset_test_split";

data::DataSource test_split_of(const Options& options, data::DataSource source) {
  source.split = options.text(kSplit);
  source.split_key = kSplit;
  source.fraction = 1;
  return source;
}

// A split that the user names is also found in files that only resemble it, such as dpo_test.jsonl.
bool can_find_files(const data::DataSource& source) {
  try {
    data::find_files(source);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// A plan asks nobody what a data set on the hub holds.
bool has_test_split(const Options& options, const data::DataSource& training) {
  const data::DataSource source = test_split_of(options, training);
  const bool is_named = options.given(kSplit);
  if (!is_named && !options.given("dataset_name")) return false;
  if (source.name.empty() || !source.data_files.empty()) return false;
  const auto is_it = [&](const data::SplitSlice& slice) { return slice.split == source.split; };
  if (std::ranges::any_of(data::parse_slices(training.split, training.split_key), is_it)) return false;
  if (is_here(source.name))
    return data::has_split(source) || (is_named && is_folder(source.name) && can_find_files(source));
  const std::string strategy = options.text("eval_strategy");
  const bool asked = options.command() == kEval || options.boolean("eval_on_start") ||
                     (strategy == "auto" ? options.given("eval_steps") : strategy != "no");
  return asked && (options.command() == kPlan || data::has_split(source));
}

}  // namespace

std::span<const Option> source_options() { return kSources; }

std::vector<data::DataSource> training_sources(const Options& options) {
  if (!options.given("dataset_name")) return listed_sources(options, "datasets", "dataset_train_split");
  if (!options.text("datasets").empty())
    options.refuse("dataset_name", "and datasets is set too. Keep one of the two.");
  refuse_split_of_file(options, "dataset_train_split", options.text("dataset_name"));
  return {named_source(options, options.text("dataset_name"), "dataset_train_split")};
}

std::vector<bool> find_test_splits(const Options& options) {
  const bool is_decided = options.changed(kSplit) || options.number("eval_fraction") > 0 ||
                          !options.text("eval_dataset_name").empty() || !options.entry("eval_datasets").items.empty();
  std::vector<bool> found;
  for (const data::DataSource& source : training_sources(options))
    found.push_back(!is_decided && has_test_split(options, source));
  return found;
}

// The split "test" gives way to the other kinds of held-out rows, and need not exist, since many recipes spell it out.
std::vector<data::DataSource> held_out_sources(const Options& options) {
  const std::string own = options.text("eval_dataset_name");
  std::vector<data::DataSource> sources = listed_sources(options, "eval_datasets", kSplit);
  const bool asked = options.changed(kSplit);
  if (options.number("eval_fraction") > 0) {
    if (!asked && own.empty() && sources.empty()) return {};
    options.refuse("eval_fraction", fmt::format("but {} names the eval set too. Keep one of the two.",
                                                asked         ? kSplit
                                                : own.empty() ? "eval_datasets"
                                                              : "eval_dataset_name"));
  }
  if (!own.empty()) {
    if (!sources.empty()) options.refuse("eval_dataset_name", "and eval_datasets is set too. Keep one of the two.");
    refuse_split_of_file(options, kSplit, own);
    data::DataSource source = named_source(options, own, kSplit);
    if (own == options.text("dataset_name")) return {source};
    return {{.name = own, .split = source.split, .split_key = kSplit, .mapping = source.mapping}};
  }
  if (!sources.empty()) return sources;
  const std::vector<bool> found = options.test_splits() ? *options.test_splits() : find_test_splits(options);
  for (size_t i = 0; const data::DataSource& source : training_sources(options)) {
    refuse_split_of_file(options, kSplit, source.name);
    refuse_training_rows_as_test(options, source);
    const bool repeats = std::ranges::any_of(sources, [&](const data::DataSource& other) {
      return other.name == source.name && other.config == source.config;
    });
    if ((found.at(i++) || asked) && !repeats) sources.push_back(test_split_of(options, source));
  }
  return sources;
}

void require_training_sources(const Options& options) {
  if (options.text("datasets").empty()) options.required("dataset_name");
}

}  // namespace preftune::cli
