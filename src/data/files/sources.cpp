#include "data/files/sources.h"

#include <algorithm>

#include "base/error.h"
#include "base/paths.h"
#include "data/files/file_formats.h"
#include "data/files/split_checks.h"
#include "data/files/splits.h"
#include "hub/dataset.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

// As in load_dataset("json", data_files=...).
bool only_names_a_format(const DataSource& source) {
  return !source.data_files.empty() && !is_here(source.name) &&
         (source.name.empty() || format_by_name("rows." + source.name) != FileFormat::kUnknown);
}

// What looks like a mistyped path is not looked for on the hub.
bool is_on_hub(const DataSource& source) {
  const fs::path path = source.name;
  if (is_here(path) || only_names_a_format(source) || !hub::is_repository_name(source.name)) return false;
  if (hub::HubDataset::is_cached(source.name)) return true;
  return path.has_parent_path() && !is_folder(path.parent_path()) && format_by_name(path) == FileFormat::kUnknown;
}

std::optional<DataFolder> folder_of(const DataSource& source) {
  if (is_folder(source.name)) return local_folder(source.name);
  if (is_on_hub(source)) return hub_folder(source.name, source.revision, false);
  return std::nullopt;
}

void check_file(const fs::path& path) {
  std::error_code failure;
  if (fs::is_regular_file(path, failure)) return;
  const bool may_be_name =
      failure && hub::is_repository_name(path.string()) && format_by_name(path) == FileFormat::kUnknown;
  throw InputError(
      "{}: {}. Check the path{}.", path.string(), failure ? failure.message() : "this is not a plain file",
      may_be_name ? fmt::format(" or, if this is a name on the hub, run `preftune fetch {} --dataset`", path.string())
                  : "");
}

Paths loose_files(const DataSource& source) {
  if (source.name.empty() && source.data_files.empty()) {
    throw InputError("dataset_name is missing. Give it in the recipe or as --dataset_name.");
  }
  Paths files;
  for (const std::string& name : only_names_a_format(source) ? source.data_files : std::vector{source.name}) {
    std::ranges::copy(is_glob(name) && !is_here(name) ? files_matching(name) : Paths{name}, std::back_inserter(files));
  }
  std::ranges::for_each(files, check_file);
  const bool has_data_files = !source.data_files.empty() && !only_names_a_format(source);
  if (has_data_files || (!source.config.empty() && source.config != "default")) {
    throw InputError("{}: is not a folder, so {} means nothing. Remove it, or name the folder.", files.front().string(),
                     has_data_files ? "data_files" : "dataset_config");
  }
  return files;
}

// Another program may have cached any part of a data set. Without the list of its files, only names such as
// "data/train-00000-of-00002.parquet" show that a split is all there.
void check_cached_shards(const DataFolder& folder, const DataSource& source, const std::vector<std::string>& names) {
  const std::string& first = names.front();
  const std::optional<Shard> shard = shard_named(first);
  const fs::path inside = fs::path(first).parent_path();
  const bool is_one_series = shard && (inside.empty() || inside == "data" || inside == source.config) &&
                             std::ranges::all_of(names, [&](const std::string& name) {
                               const std::optional<Shard> other = shard_named(name);
                               return other && other->series == shard->series && other->count == shard->count;
                             });
  const hub::HubSnapshot& snapshot = folder.hub->snapshot();
  if (!is_one_series) snapshot.refuse_as_incomplete(fmt::format("the split of {} may have further files", first));
  if (std::ssize(names) != shard->count)
    snapshot.refuse_as_incomplete(
        fmt::format("it holds {} of the {} files {}*", names.size(), shard->count, shard->series));
}

std::vector<std::string> names_in(const DataFolder& folder, const DataSource& source, const std::string& split) {
  std::vector<std::string> names = source.data_files.empty() ? files_of_split(folder, source, split)
                                                             : data_files_matching(folder, source.data_files);
  if (names.empty()) throw InputError("{}: the split \"{}\" has no files. Name another.", folder.title, split);
  return names;
}

std::vector<std::string> names_in_unlisted(const DataFolder& folder, const DataSource& source,
                                           const std::string& split) {
  std::vector<std::string> names;
  try {
    names = names_in(folder, source, split);
  } catch (const InputError& failure) {
    folder.hub->snapshot().refuse_as_incomplete(
        fmt::format("it lacks files of the split \"{}\" ({})", split, failure.what()));
  }
  const bool names_each_file = !source.data_files.empty() && names == source.data_files;
  if (!names_each_file) check_cached_shards(folder, source, names);
  return names;
}

bool is_unlisted(const DataFolder& folder) { return folder.hub && !folder.hub->knows_all_files(); }

Paths files_in(const DataFolder& folder, const DataSource& source, const std::string& split) {
  const std::vector<std::string> names = (is_unlisted(folder) ? names_in_unlisted : names_in)(folder, source, split);
  Paths files;
  for (const std::string& name : names) check_file(files.emplace_back(folder.get(name)));
  return files;
}

std::string title_of(const Paths& files) {
  if (files.size() == 1) return files.front().string();
  return fmt::format("{} to {} (as one file)", files.front().string(), files.back().filename().string());
}

bool has_splits(const DataFolder& folder, const DataSource& source) {
  return source.data_files.empty() &&
         std::ranges::all_of(parse_slices(source.split, source.split_key),
                             [&](const SplitSlice& slice) { return has_split(folder, source, slice.split); });
}

}  // namespace

SourceFiles find_files(const DataSource& source) {
  const std::optional<DataFolder> folder = folder_of(source);
  SourceFiles found;
  for (const SplitSlice& slice : parse_slices(source.split, source.split_key)) {
    if ((!folder || !source.data_files.empty()) && !found.slices.empty() &&
        slice.split != found.slices[0].slice.split) {
      throw InputError("{} is \"{}\", but {} is one split. Name a folder that has them.", source.split_key,
                       source.split, title_of(found.slices[0].files));
    }
    found.slices.push_back({slice, folder ? files_in(*folder, source, slice.split) : loose_files(source)});
  }
  const bool is_local = !folder || !folder->hub;
  if (!is_local) folder->hub->snapshot().update_ref();
  if (is_local && !source.revision.empty() && source.revision != "main") {
    throw InputError("{}: is not on the hub, so it has no revision {}. Remove that.", source.name, source.revision);
  }
  const bool is_plain = is_local && found.slices.size() == 1 && found.slices[0].slice.is_whole();
  found.title = is_plain ? title_of(found.slices[0].files)
                         : fmt::format("{} ({})", folder ? source.name : title_of(found.slices[0].files), source.split);
  if (source.fraction != 1) found.title += fmt::format(" x {}", source.fraction);
  return found;
}

bool has_split(const DataSource& source) {
  const std::optional<DataFolder> folder = folder_of(source);
  if (!folder) return false;
  if (has_splits(*folder, source)) return true;
  if (is_unlisted(*folder))
    folder->hub->snapshot().refuse_as_incomplete(fmt::format("it lacks files of the split \"{}\"", source.split));
  return false;
}

std::string hub_commit_of(const DataSource& source) {
  if (!is_on_hub(source)) return "";
  return hub::HubDataset(source.name, source.revision, false).snapshot().folder().filename();
}

fs::path fetch_dataset(const DataSource& training, const DataSource& held_out, bool held_out_must_exist) {
  const DataFolder folder = hub_folder(training.name, training.revision, true);
  const auto fetch = [&](const DataSource& source) {
    for (const SplitSlice& slice : parse_slices(source.split, source.split_key)) files_in(folder, source, slice.split);
  };
  fetch(training);
  if (held_out_must_exist || has_splits(folder, held_out)) fetch(held_out);
  folder.hub->snapshot().update_ref();
  return folder.hub->snapshot().folder();
}

}  // namespace preftune::data
