#include "train/adapter_origin.h"

#include "base/error.h"
#include "base/paths.h"
#include "io/model_record.h"

namespace preftune {

void quantise_as_trained(const RunIdentity& origin, const std::filesystem::path& adapter, ModelSettings& settings) {
  const std::string quantization = origin.text(std::string(kBaseModel) + kQuantizationOf);
  if (quantization != kSingleNf4 && quantization != kDoubleNf4) return;
  // A base that is stored in NF4 needs no setting.
  if (origin.text(std::string(kBaseModel) + kConfigOf).find("quantization_config") != std::string::npos) return;
  const auto adopt = [&](const char* key, bool& setting, bool as_trained) {
    if (setting != as_trained && settings.given_4bit_keys.contains(key)) {
      throw InputError(
          "{} is {}, but the adapter in {} was trained on a base in {}. Remove the key. To add the adapter to the "
          "original weights, run preftune-merge on it with --merge_lora --merge_base original.",
          key, setting, adapter.string(), quantization);
    }
    setting = as_trained;
  };
  adopt("load_in_4bit", settings.load_in_4bit, true);
  adopt("bnb_4bit_use_double_quant", settings.double_quantised, quantization == kDoubleNf4);
}

void check_base_is_as_trained(const World& world, const RunIdentity& origin, ModelSource& source) {
  const std::string role = kBaseModel;
  RunIdentity now;
  if (origin.has(role)) now.entries[role] = source.fingerprint(world);
  world.together([&] {
    now.entries[role + kConfigOf] = canonical_config(source.stored_config);
    if (origin.has(role + kSampleOf)) now.entries[role + kSampleOf] = source.weights->sample_fingerprint();
    const std::vector<IdentityChange> changes = origin.changes_to(now);
    if (changes.empty()) return;
    throw InputError(
        "{}: the adapter in {} was trained with {}. Give that model as model_name_or_path, and the adapter as "
        "lora_model_dir. To put the adapter on another model on purpose, remove {} from its folder.",
        source.name, source.adapter_folder.string(), describe(changes),
        is_here(source.adapter_folder / kModelRecordFile) ? kModelRecordFile : kSampleFingerprintFile);
  });
}

}  // namespace preftune
