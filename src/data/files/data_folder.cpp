#include "data/files/data_folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <memory>

#include "base/ascii.h"
#include "base/error.h"
#include "base/path_pattern.h"
#include "checkpoint/run_files.h"
#include "hub/dataset.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> parts_of(std::string_view path) {
  std::vector<std::string> parts;
  while (!path.empty()) {
    if (const std::string_view part = take_until(path, '/'); !part.empty() && part != ".") parts.emplace_back(part);
  }
  return parts;
}

// reached[n] says that the pattern so far can match the first n parts of the name.
bool matches(const std::vector<std::string>& pattern, const std::vector<std::string>& name) {
  std::vector<bool> reached(name.size() + 1);
  reached[0] = true;
  for (const std::string& part : pattern) {
    if (part.starts_with("**")) {
      for (size_t n = 1; n <= name.size(); ++n) reached[n] = reached[n] || reached[n - 1];
      if (part == "**") continue;
    }
    for (size_t n = name.size(); n > 0; --n) {
      reached[n] = reached[n - 1] && (part == name[n - 1] || fnmatch(part.c_str(), name[n - 1].c_str(), 0) == 0);
    }
    reached[0] = false;
  }
  return reached.back();
}

// By folder, then by name.
void put_in_order(std::vector<std::string>& names) {
  std::ranges::sort(names, {}, [](std::string name) {
    std::ranges::replace(name, '/', '\0');
    return name;
  });
}

}  // namespace

fs::path DataFolder::get(const std::string& name) const { return hub ? hub->get(name) : fs::path(title) / name; }

bool DataFolder::has(const std::string& name) const { return std::ranges::find(names, name) != names.end(); }

std::vector<std::string> DataFolder::matching(const std::string& pattern) const {
  const std::vector<std::string> parts = parts_of(is_glob(pattern) ? pattern : pattern + "/**");
  std::vector<std::string> found;
  for (const std::string& name : names) {
    if (matches(parts, parts_of(name))) found.push_back(name);
  }
  return found;
}

DataFolder local_folder(const fs::path& folder) {
  DataFolder listed{folder.string()};
  std::error_code failure;
  for (fs::recursive_directory_iterator entry(folder, failure), end; !failure && entry != end;
       entry.increment(failure)) {
    if (entry->path().filename().string().starts_with('.') || checkpoint::is_run_output(entry->path())) {
      entry.disable_recursion_pending();
    } else if (std::error_code broken; !entry->is_directory(broken)) {
      listed.names.push_back(entry->path().lexically_relative(folder).string());
    }
  }
  if (failure) throw InputError("{}: cannot be listed ({}).", folder.string(), failure.message());
  put_in_order(listed.names);
  return listed;
}

DataFolder hub_folder(const std::string& name, const std::string& revision, bool refresh) {
  DataFolder listed{name, std::make_shared<hub::HubDataset>(name, revision, refresh)};
  for (const std::string& file : listed.hub->files()) {
    if (!file.starts_with('.') && file.find("/.") == std::string::npos) listed.names.push_back(file);
  }
  put_in_order(listed.names);
  return listed;
}

bool is_glob(const std::string& path) { return path.find_first_of("*?[") != std::string::npos; }

// The system's glob() has no `**`, so below the first of those the folders are listed.
std::vector<fs::path> files_matching(const std::string& glob) {
  std::vector<fs::path> files;
  if (const size_t deep = glob.find("**"); deep == std::string::npos) {
    files = paths_matching(glob);
    std::erase_if(files, [](const fs::path& path) { return fs::is_directory(path); });
    // A pattern that spells out a file's name, such as "runs/*/samples.jsonl", asks for those files.
    if (is_glob(fs::path(glob).filename())) std::erase_if(files, checkpoint::is_run_output);
  } else {
    const size_t below = glob.rfind('/', deep) + 1;
    for (const fs::path& top : paths_matching(below == 0 ? "." : glob.substr(0, below))) {
      for (const std::string& name : local_folder(top).matching(glob.substr(below))) files.push_back(top / name);
    }
  }
  if (files.empty()) throw InputError("{}: no file matches. Check the pattern.", glob);
  std::ranges::sort(files);
  return files;
}

}  // namespace preftune::data
