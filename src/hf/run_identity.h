// One record of all that decides a run's result: its settings, its rows, and the content of the models that it reads.
// Checkpoints and written models keep it. A resume, a job that finds its work done, a merge and the loading of an
// adapter all compare it. docs/checkpoint-format.md lists the entries.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tensor/weight_format.h"

namespace preftune::hf {

// An entry that describes a model is named by the model's role, and then by one of the endings below. The role alone
// names the fingerprint of its weights, which is empty if the run has no such model.
inline constexpr const char* kBaseModel = "base_model";
inline constexpr const char* kReferenceModel = "reference_model";
inline constexpr const char* kRewardModel = "reward_model";
inline constexpr const char* kTeacherModel = "teacher";  // Only a distillation has these entries.

inline constexpr const char* kConfigOf = ".config";
inline constexpr const char* kQuantizationOf = ".quantization";  // As quantization_of() gives it.
inline constexpr const char* kAdapterOf = ".adapter";            // The adapter that is loaded with it.
inline constexpr const char* kSampleOf = ".sample";              // All that the first release knew of the weights.

// Ends the name of an entry that has a line for each file: a checksum, a space and the file's name.
inline constexpr const char* kFilesOf = ".files";

// "none", "nf4", "double nf4" or "int8", and the reverse. Any other word is WeightFormat::kFloat.
const char* quantization_of(WeightFormat format);
WeightFormat format_named(std::string_view quantization);

struct IdentityChange {
  std::string name;
  std::string description;  // Continues "It was trained with ": `beta "0.1", not "0.2"`
};

struct RunIdentity {
  std::map<std::string, std::string> entries;  // A setting has its option's name.

  // From a checkpoint's notes, and the reverse. Of the first release's notes, this takes the entries of the models.
  static RunIdentity of_notes(const std::map<std::string, std::string>& notes);
  std::map<std::string, std::string> notes() const;

  bool has(const std::string& name) const { return entries.contains(name); }
  std::string text(const std::string& name) const { return has(name) ? entries.at(name) : ""; }

  // Compares the entries that both have, so a record is checked as far as it goes.
  std::vector<IdentityChange> changes_to(const RunIdentity& now) const;
};

// All the descriptions, in one phrase.
std::string describe(const std::vector<IdentityChange>& changes);

// A config.json on one line, with sorted keys, and without the keys that do not bear on what the model computes.
std::string canonical_config(const std::string& text);

}  // namespace preftune::hf
