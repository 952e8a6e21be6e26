// Refuses the files of a split where they may not be all of its rows, each once.
#pragma once

#include <string>
#include <vector>

#include "data/files/data_folder.h"

namespace preftune::data {

// These throw InputError.
// Files of two formats, or a file beside its compressed self, could be parts or copies.
void check_are_no_copies(const DataFolder& folder, const std::vector<std::string>& names);
// Of names such as "train-00001-of-00003.parquet".
void check_no_shard_is_missing(const DataFolder& folder, const std::vector<std::string>& names);

// Whether the name ends as that one does.
bool is_numbered_shard(const std::string& name);

}  // namespace preftune::data
