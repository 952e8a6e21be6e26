// The folder in which stores are kept for later runs, each named by all that decides its rows.
#pragma once

#include <filesystem>
#include <string>

#include "data/files/record_files.h"

namespace preftune::data {

// preftune/tokens under XDG_CACHE_HOME or ~/.cache. Empty if there is no home.
std::string usual_cache_folder();

// A job's files, and the key of the rows that they held when they were found.
class KeyedFiles {
 public:
  KeyedFiles(const DatasetSettings& settings, Part part, const std::string& encoder_identity);

  RecordFiles& records() { return records_; }
  // From the files' contents, the settings, the tokenizer and template, and this very program.
  const std::string& key() const { return key_; }
  // Throws InputError if a file has been written to or replaced, so that its records are no longer the key's.
  void check_unchanged() const;

 private:
  RecordFiles records_;
  std::string stamp_;  // Taken before the key.
  std::string key_;
};

std::filesystem::path store_path(const std::filesystem::path& folder, const std::string& key);

// Marks this store as used, and removes from its folder those that no job has used for long.
void keep_fresh(const std::filesystem::path& store);

}  // namespace preftune::data
