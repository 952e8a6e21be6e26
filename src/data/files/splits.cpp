#include "data/files/splits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "data/files/dataset_card.h"
#include "data/files/file_formats.h"
#include "data/files/split_checks.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Splits = std::map<std::string, Names>;

bool is_plain_json_lines(const std::string& name) { return name.ends_with(".jsonl") || name.ends_with(".ndjson"); }

bool is_description(const fs::path& name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"});
  return std::ranges::count(kNames, name.filename().string()) > 0;
}

bool is_data(const std::string& name) { return format_by_name(name) != FileFormat::kUnknown && !is_description(name); }

// A shard's number begins with "-" and a digit. A file with no name of its own belongs to its folder's split.
std::string split_of(const fs::path& file) {
  std::string name = without_compression_ending(file).stem().string();
  const auto starts_number = [](char sign, char digit) { return sign == '-' && digit >= '0' && digit <= '9'; };
  name.erase(std::ranges::adjacent_find(name, starts_number), name.end());
  const bool nameless = name == "part" || name == "data" || name == "shard" || name.empty() || is_digits(name);
  return nameless && file.has_parent_path() ? file.parent_path().filename().string() : name;
}

// "state.json" lists the files of a saved split. Others beside them hold the results of map() and filter().
Names saved_files(const DataFolder& folder, const std::string& inside) {
  const fs::path path = folder.get(inside + "state.json");
  Names names;
  try {
    const auto state = nlohmann::json::parse(read_file(path));
    for (const auto& file : state.at("_data_files")) names.push_back(inside + file.at("filename").get<std::string>());
  } catch (const nlohmann::json::exception&) {
    throw InputError("{}: does not list the files of a data set. Call save_to_disk again.", path.string());
  }
  for (const std::string& name : names) {
    if (!folder.has(name))
      throw InputError("{}: lists {}, which is not in its folder. Copy it again.", path.string(), name);
  }
  return names;
}

// Of the files below `inside`, which is empty or ends in a slash.
Splits splits_by_name(const DataFolder& folder, const std::string& inside) {
  Splits splits;
  std::set<std::string> saved;
  for (const std::string& name : folder.names) {
    if (!name.starts_with(inside) || !is_data(name)) continue;
    const std::string parent = name.substr(0, name.rfind('/') + 1);
    if (!name.ends_with(".arrow") || !folder.has(parent + "state.json")) {
      splits[split_of(name.substr(inside.size()))].push_back(name);
    } else if (saved.insert(parent).second) {
      const std::string split = parent == inside ? "train" : fs::path(name).parent_path().filename().string();
      std::ranges::copy(saved_files(folder, parent), std::back_inserter(splits[split]));
    }
  }
  return splits;
}

// The split that a word in a file's path stands for, as in "dpo_train.csv" or "dev/a.json". Empty: none.
std::string usual_split_of(const std::string& name) {
  constexpr auto kWords = std::to_array<std::pair<std::string_view, const char*>>({{"train", "train"},
                                                                                   {"training", "train"},
                                                                                   {"validation", "validation"},
                                                                                   {"valid", "validation"},
                                                                                   {"dev", "validation"},
                                                                                   {"val", "validation"},
                                                                                   {"test", "test"},
                                                                                   {"testing", "test"},
                                                                                   {"eval", "test"},
                                                                                   {"evaluation", "test"}});
  std::string words = lower_case(name);
  std::ranges::replace_if(words, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  for (std::string_view rest = words; !rest.empty();) {
    const std::string_view word = take_until(rest, ' ');
    for (const auto& [known, split] : kWords) {
      if (word == known) return split;
    }
  }
  return "";
}

// As `datasets` does, where no split has the very name: a word in the paths decides, and if none has such a word all
// is "train". But "train_sft" and "train_prefs" are not taken for one split.
Names files_by_word(const Splits& splits, const std::string& split, size_t inside) {
  std::map<std::string, Names> by_word;
  for (const auto& [own, names] : splits) {
    for (const std::string& name : names) by_word[usual_split_of(name.substr(inside))].push_back(name);
  }
  if (by_word.size() == 1 && by_word.contains("")) return split == "train" ? by_word[""] : Names{};
  Names names = by_word[split];
  std::set<std::string> kinds;
  for (const std::string& name : names) {
    const fs::path path = name.substr(inside);
    std::string kind =
        usual_split_of(path.parent_path().string()).empty() ? path.parent_path() / split_of(path) : path.parent_path();
    std::erase_if(kind, [](char letter) { return letter >= '0' && letter <= '9'; });
    kinds.insert(kind);
  }
  return kinds.size() == 1 ? names : Names{};
}

Subset subset_of(const DataFolder& folder, const std::string& wanted) {
  const std::vector<Subset> subsets =
      folder.has("README.md") ? read_subsets(folder.get("README.md")) : std::vector<Subset>{};
  if (subsets.empty()) {
    if (wanted.empty() || !folder.matching(wanted).empty()) return {.folder = wanted.empty() ? "" : wanted + "/"};
    if (wanted == "default") return {};
    throw InputError("{}: has no subset or folder \"{}\". Correct or remove dataset_config.", folder.title, wanted);
  }
  Names names;
  for (const Subset& subset : subsets) {
    if (wanted.empty() ? subset.is_default || subsets.size() == 1 : subset.name == wanted) return subset;
    names.push_back(subset.name);
  }
  if (!wanted.empty() && !folder.matching(wanted).empty()) return {.folder = wanted + "/"};
  const auto usual = std::ranges::find(subsets, "default", &Subset::name);
  if (wanted.empty() && usual != subsets.end()) return *usual;
  throw InputError("{}: has no {} (it has {}). Name one with dataset_config.", folder.title,
                   wanted.empty() ? "default subset" : fmt::format("subset \"{}\"", wanted), fmt::join(names, ", "));
}

bool in_one_folder(const Names& names) {
  const auto parent = [](const std::string& name) { return fs::path(name).parent_path(); };
  return std::ranges::all_of(names, [&](const std::string& name) { return parent(name) == parent(names.front()); });
}

// In a local folder, the JSON Lines files by the split whose name they bear.
Splits own_json_lines(const DataFolder& folder, const DataSource& source) {
  Splits splits;
  if (folder.hub || !source.config.empty()) return splits;
  for (const std::string& name : folder.names) {
    if (is_plain_json_lines(name)) splits[split_of(name)].push_back(name);
  }
  std::erase_if(splits, [](const auto& split) { return !in_one_folder(split.second); });
  return splits;
}

[[noreturn]] void refuse_split(const DataFolder& folder, const DataSource& source, const std::string& split,
                               const Splits& splits) {
  Names names;
  for (const auto& [name, files] : splits) names.push_back(name);
  if (!names.empty()) {
    throw InputError("{}: has no split \"{}\" (it has {}). Name one with {}.", folder.title, split,
                     fmt::join(names, ", "), source.split_key);
  }
  throw InputError("{}: has no JSON Lines, JSON, Parquet, Arrow or CSV file, such as {}.jsonl. Name another.",
                   folder.title, split);
}

// A script that is named after its data set decides what the rows are, whatever files lie beside it.
void refuse_script(const DataFolder& folder) {
  const std::string script = fs::path(folder.title).filename().string() + ".py";
  if (!folder.has(script) || (!folder.hub && std::ranges::any_of(folder.names, is_data))) return;
  throw InputError(
      "{}: is made by a loading script, {}, and preftune runs no Python. Name its files with data_files, or give the "
      "revision refs/convert/parquet, which the hub makes of most data sets.",
      folder.title, script);
}

// As in `datasets`, "train_extra.jsonl" belongs with "train.jsonl", unless either is a numbered shard.
Names files_by_name(const DataFolder& folder, const DataSource& source, const std::string& split,
                    const std::string& inside) {
  const Splits splits = splits_by_name(folder, inside);
  if (!splits.contains(split)) {
    Names names = files_by_word(splits, split, inside.size());
    if (names.empty()) refuse_split(folder, source, split, splits);
    return names;
  }
  Names names = splits.at(split);
  const std::string first = names.front();
  for (const std::string& name : names) {
    if (in_one_folder({first, name})) continue;
    throw InputError("{}: both {} and {} hold a split \"{}\". Name the folder of one, or give it as dataset_config.",
                     folder.title, first, name, split);
  }
  if (shard_named(first).has_value()) return names;
  const bool is_in_own_folder = fs::path(first).parent_path().filename() == split;
  for (const auto& [other, files] : splits) {
    for (const std::string& name : files) {
      const bool has_word = is_in_own_folder || usual_split_of(fs::path(name).filename()) == split;
      if (other != split && has_word && in_one_folder({first, name}) && !shard_named(name).has_value())
        names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace

Names data_files_matching(const DataFolder& folder, const Names& patterns) {
  Names names;
  for (const std::string& pattern : patterns) {
    Names found = folder.has(pattern) ? Names{pattern} : folder.matching(pattern);
    std::erase_if(found, is_description);
    if (std::ranges::any_of(found, is_data)) std::erase_if(found, std::not_fn(is_data));
    if (found.empty()) throw InputError("{}: has no file that matches {}. Check data_files.", folder.title, pattern);
    names.insert(names.end(), found.begin(), found.end());
  }
  return names;
}

Names files_of_split(const DataFolder& folder, const DataSource& source, const std::string& split) {
  const Subset subset = subset_of(folder, source.config);
  Names names;
  if (subset.patterns.empty()) {
    refuse_script(folder);
    names = files_by_name(folder, source, split, subset.folder);
    check_are_no_copies(folder, names);
  } else {
    if (!subset.patterns.contains(split)) refuse_split(folder, source, split, subset.patterns);
    Names patterns = subset.patterns.at(split);
    for (std::string& pattern : patterns) pattern.insert(0, subset.folder);
    names = data_files_matching(folder, patterns);
  }
  check_no_shard_is_missing(folder, names);
  return names;
}

// Beside "train.jsonl", a "test.json" is more likely to hold results than rows.
bool has_split(const DataFolder& folder, const DataSource& source, const std::string& split) {
  const Splits own = own_json_lines(folder, source);
  if (own.contains(split) || own.contains("train")) return own.contains(split);
  if (!own.empty() && !splits_by_name(folder, "").contains("train")) return false;
  const Subset subset = subset_of(folder, source.config);
  return subset.patterns.empty() ? splits_by_name(folder, subset.folder).contains(split)
                                 : subset.patterns.contains(split);
}

}  // namespace preftune::data
