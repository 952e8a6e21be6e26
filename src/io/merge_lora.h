// Adds a LoRA adapter to its base model, and writes the sum as a Hugging Face folder.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "io/architecture.h"
#include "io/checkpoint.h"

namespace preftune {

// The notes of a LoRA checkpoint, which docs/checkpoints.md defines.
inline constexpr const char* kBaseFolderNote = "base_folder";
inline constexpr const char* kBaseModelNote = "base_model";
inline constexpr const char* kBaseTiedHeadNote = "base_tied_head";
inline constexpr const char* kNf4Note = "nf4";
inline constexpr const char* kNf4TensorsNote = "nf4_tensors";

// An adapter's folder keeps kBaseModelNote in a file, since PEFT fails on unknown keys in adapter_config.json.
ModelFiles with_base_fingerprint(ModelFiles files, const std::string& fingerprint);
std::string base_fingerprint_in(const std::filesystem::path& adapter);  // Empty if it has none.

// kAuto is kQuantised for a QLoRA checkpoint, since that reproduces the trained model, and else kOriginal.
enum class MergeBase : uint8_t { kAuto, kQuantised, kOriginal };

struct LoraMergeSettings {
  std::string base_model;  // A name or a folder. Empty: the one that the adapter was trained on.
  MergeBase base = MergeBase::kAuto;
  std::optional<DType> dtype;  // Empty: the base's.
  // Of the model in a folder, as kBaseModelNote begins. Unset: the base's values are not compared.
  std::function<std::string(const std::filesystem::path&)> fingerprint_of;
  // By model_type.
  std::function<FamilyOutline(std::string_view)> outline_of = [](std::string_view) { return FamilyOutline{"Llama"}; };
};

// Both throw InputError if the base does not fit the adapter. A merge that fails leaves `out` as it was.
void merge_lora_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& out,
                           const LoraMergeSettings& settings);
void merge_lora_folder(const std::filesystem::path& folder, const std::filesystem::path& out,
                       const LoraMergeSettings& settings);

}  // namespace preftune
