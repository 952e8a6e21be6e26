// Finds the files of a split in a data set's folder, as the Hugging Face hub and `save_to_disk` lay them out.
#pragma once

#include <string>
#include <vector>

#include "data/files/data_folder.h"
#include "data/settings.h"

namespace preftune::data {

// The names of the files, in order. `source` gives the subset, and the option to name in a message. Throws InputError.
std::vector<std::string> files_of_split(const DataFolder& folder, const DataSource& source, const std::string& split);

// Whether a split has this very name.
bool has_split(const DataFolder& folder, const DataSource& source, const std::string& split);

// The names that match, without such files as README.md. Throws InputError if a pattern has none.
std::vector<std::string> data_files_matching(const DataFolder& folder, const std::vector<std::string>& patterns);

}  // namespace preftune::data
