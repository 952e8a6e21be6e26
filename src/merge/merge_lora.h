// Adds a LoRA adapter to its base model, and writes the sum as a Hugging Face folder.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "tensor/weight_format.h"

namespace preftune::merge {

// The notes of a LoRA checkpoint, which docs/checkpoint-format.md defines.
inline constexpr const char* kBaseFolderNote = "base_folder";
inline constexpr const char* kBaseTiedHeadNote = "base_tied_head";
inline constexpr const char* kNf4Note = "nf4";
inline constexpr const char* kNf4TensorsNote = "nf4_tensors";
inline constexpr const char* kInt8TensorsNote = "int8_tensors";

// The notes that say which of the base's tensors were quantised, and how. None if there are no such tensors.
std::map<std::string, std::string> quantisation_notes(WeightFormat format, const std::vector<TensorInfo>& tensors);

// kAuto is kQuantised for a QLoRA adapter, since that reproduces the trained model, and else kOriginal.
enum class MergeBase : uint8_t { kAuto, kQuantised, kOriginal };

struct LoraMergeSettings {
  std::string base_model;  // A name or a folder. Empty: the one that the adapter was trained on.
  MergeBase base = MergeBase::kAuto;
  std::optional<DType> dtype;  // Empty: the base's, or fp32 if that would lose the update.
  bool overwrites = true;      // Else a model that is in the way is refused.
};

// Both throw InputError if the base does not fit the adapter, or is not the one that it was trained on. A merge that
// fails leaves `out` as it was.
void merge_lora_checkpoint(const checkpoint::Checkpoint& checkpoint, const std::filesystem::path& out,
                           const LoraMergeSettings& settings);
void merge_lora_folder(const std::filesystem::path& folder, const std::filesystem::path& out,
                       const LoraMergeSettings& settings);

}  // namespace preftune::merge
