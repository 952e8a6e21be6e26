// The files of a data set that is a folder, here or on the hub, by their names inside it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace preftune::hub {
class HubDataset;
}

namespace preftune::data {

struct DataFolder {
  std::string title;                     // What the user calls it.
  std::shared_ptr<hub::HubDataset> hub;  // Null: `title` is its path.
  std::vector<std::string> names;        // In order. None is hidden, or is the output of a run.

  std::filesystem::path get(const std::string& name) const;  // Downloads the file, if need be.
  bool has(const std::string& name) const;
  // `*`, `?` and `[...]` stay within a folder, and `**` crosses folders. A folder's name matches the files in it.
  std::vector<std::string> matching(const std::string& pattern) const;
};

// These throw InputError.
DataFolder local_folder(const std::filesystem::path& folder);
DataFolder hub_folder(const std::string& name, const std::string& revision, bool refresh);

bool is_glob(const std::string& path);
std::vector<std::filesystem::path> files_matching(const std::string& glob);  // In order. Throws InputError if none.

}  // namespace preftune::data
