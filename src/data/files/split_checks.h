// Refuses the files of a split where they may not be all of its rows, each once.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/files/data_folder.h"

namespace preftune::data {

// These throw InputError.
// Files of two formats, or a file beside its compressed self, could be parts or copies.
void check_are_no_copies(const DataFolder& folder, const std::vector<std::string>& names);
// Of names such as "train-00001-of-00003.parquet".
void check_no_shard_is_missing(const DataFolder& folder, const std::vector<std::string>& names);

struct Shard {
  std::string series;
  int64_t number = 0;
  int64_t count = 0;
};

// Nothing unless the name has such a number and count.
std::optional<Shard> shard_named(const std::string& name);

}  // namespace preftune::data
