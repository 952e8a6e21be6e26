// Adds a LoRA adapter to its base model, and writes the sum as a Hugging Face folder.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "hf/architecture.h"

namespace preftune::merge {

// The notes of a LoRA checkpoint, which docs/checkpoints.md defines.
inline constexpr const char* kBaseFolderNote = "base_folder";
inline constexpr const char* kBaseTiedHeadNote = "base_tied_head";
inline constexpr const char* kNf4Note = "nf4";
inline constexpr const char* kNf4TensorsNote = "nf4_tensors";

// kAuto is kQuantised for a QLoRA adapter, since that reproduces the trained model, and else kOriginal.
enum class MergeBase : uint8_t { kAuto, kQuantised, kOriginal };

struct LoraMergeSettings {
  std::string base_model;  // A name or a folder. Empty: the one that the adapter was trained on.
  MergeBase base = MergeBase::kAuto;
  std::optional<DType> dtype;  // Empty: the base's, or fp32 if that would lose the update.
  // These two need the table of families. Of the model in a folder: the identity's entry kSampleOf, and the names of
  // the matrices that load_in_4bit quantises.
  std::function<std::string(const std::filesystem::path&)> sample_of;
  std::function<std::vector<std::string>(const std::filesystem::path&)> quantised_in;
  // By model_type.
  std::function<hf::FamilyOutline(std::string_view)> outline_of = [](std::string_view) {
    return hf::FamilyOutline{"Llama"};
  };
};

// Both throw InputError if the base does not fit the adapter, or is not the one that it was trained on. A merge that
// fails leaves `out` as it was.
void merge_lora_checkpoint(const checkpoint::Checkpoint& checkpoint, const std::filesystem::path& out,
                           const LoraMergeSettings& settings);
void merge_lora_folder(const std::filesystem::path& folder, const std::filesystem::path& out,
                       const LoraMergeSettings& settings);

}  // namespace preftune::merge
