// preftune_model.json, which lies beside each model or adapter that we write. It says which files are ours, so that
// no other is ever removed, and which run made them. PEFT fails on unknown keys in adapter_config.json, so this is a
// file of its own.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hf/model_card.h"
#include "hf/run_identity.h"

namespace preftune::hf {

inline constexpr const char* kModelRecordFile = "preftune_model.json";
// What the first release kept beside an adapter.
inline constexpr const char* kSampleFingerprintFile = "base_fingerprint.txt";

struct ModelRecord {
  RunIdentity identity;
  int64_t step = 0;
  bool ends_run = false;                     // A run wrote it as its last act. False for a merge.
  std::string dtype;                         // Empty if the run was asked to write no model.
  std::map<std::string, std::string> files;  // By name, the file_checksum() as it was written.
  bool dtype_was_asked = false;              // The run's save_dtype named it.
  // By absolute path, the folder_stamp() of each folder that a merge made it from. Empty for a run's model.
  std::map<std::string, std::string> sources;
  std::string job_id;  // Of the training job that wrote it. Empty for a merge.
  ModelCard card;

  // For a merge of a checkpoint with these notes.
  static ModelRecord of_notes(const std::map<std::string, std::string>& notes, int64_t step);

  std::string text() const;
  // Nothing if `text` is not such a record.
  static std::optional<ModelRecord> parse(const std::string& text);
  static std::optional<ModelRecord> in(const std::filesystem::path& folder);

  // Whether the folder holds all the weights that were written.
  bool has_weights_in(const std::filesystem::path& folder) const;
  // And every other file too.
  bool is_whole_in(const std::filesystem::path& folder) const;
  std::vector<std::string> changed_in(const std::filesystem::path& folder) const;  // The files for which it is not.

  // Whether all that a merge made it from is still there, untouched.
  bool can_be_made_again() const;
};

// Of the names, sizes and times of the files in a folder, apart from hidden ones.
std::string folder_stamp(const std::filesystem::path& folder);

// Of a small file's bytes, or of a thousand blocks that are spread over a large one.
std::string file_checksum(const std::filesystem::path& file);
// What file_checksum() gives for a file with these bytes.
std::string content_checksum(std::string_view bytes);

// Whether a loader may take a file of this name for part of a model or an adapter. True for the record too.
bool is_part_of_model(std::string_view name);

// The names of such files in a folder. Those from which loaders start come first, and the record comes last.
struct ModelInFolder {
  std::vector<std::string> ours;     // As we wrote them, with the card.
  std::vector<std::string> foreign;  // Another program's, or changed since.

  std::vector<std::string> all() const;
};
ModelInFolder find_model_files(const std::filesystem::path& folder);

// Whether weights are among these files.
bool has_weights(const std::vector<std::string>& names);

// Moves these files of `folder` into a new folder in it, named earlier-model, and says so.
void set_model_aside(const std::filesystem::path& folder, const std::vector<std::string>& names);

// Takes the model that we wrote, if any, out of `folder`. It is set aside whole, with what the user has changed or
// added, unless none of its weights are left.
void retire_model(const std::filesystem::path& folder);

// What an adapter's folder says of the run that trained it. Empty for an adapter from another trainer. Throws
// InputError if the weights there are no longer that run's.
RunIdentity identity_of_adapter(const std::filesystem::path& folder);

}  // namespace preftune::hf
