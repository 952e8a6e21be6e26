// Finds the files that a DataSource names: a file, a glob, a folder, or a data set on the hub. All throw InputError.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "data/files/slices.h"
#include "data/settings.h"

namespace preftune::data {

struct SlicedFiles {
  SplitSlice slice;
  std::vector<std::filesystem::path> files;  // Of the whole split.
};

struct SourceFiles {
  std::string title;                // What the user calls it.
  std::vector<SlicedFiles> slices;  // One for each term of "a+b".
};

// Downloads what the cache lacks of the splits that are named.
SourceFiles find_files(const DataSource& source);

// False for files and globs, which have no splits, and for a path that does not exist.
bool has_split(const DataSource& source);

// Empty unless the source is on the hub.
std::string hub_commit_of(const DataSource& source);

// Asks the hub what the revision is now, and downloads the splits that the two name. Unless `held_out_must_exist`, the
// data set may lack those. Returns the snapshot's folder.
std::filesystem::path fetch_dataset(const DataSource& training, const DataSource& held_out, bool held_out_must_exist);

}  // namespace preftune::data
