// The subsets and splits that a data set declares under `configs:` in the front matter of its README.md.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace preftune::data {

struct Subset {
  std::string name;
  bool is_default = false;
  std::string folder;                                        // Empty, or it ends in a slash.
  std::map<std::string, std::vector<std::string>> patterns;  // By split, inside `folder`. Empty: the names decide.
};

// Empty if it declares none. Throws InputError.
std::vector<Subset> read_subsets(const std::filesystem::path& readme);

}  // namespace preftune::data
