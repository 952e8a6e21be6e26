// The files and folders that a job reads, which its output must spare.
#pragma once

#include <filesystem>
#include <vector>

#include "load/model_source.h"

namespace preftune::train {

// The base's folder, the adapter's and the tokenizer's.
std::vector<std::filesystem::path> inputs_of(const load::ModelSource& source);

// The data files on this machine's disks, and the chat templates. Reads the data's folders, so one rank calls it.
std::vector<std::filesystem::path> files_named_by(const JobSettings& settings);

}  // namespace preftune::train
