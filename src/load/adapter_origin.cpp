#include "load/adapter_origin.h"

#include "base/error.h"
#include "base/paths.h"
#include "hf/model_config.h"
#include "hf/model_record.h"
#include "io/set_aside.h"

namespace preftune::load {

void quantise_as_trained(const hf::RunIdentity& origin, const std::filesystem::path& adapter, ModelSettings& settings) {
  const std::string quantization = origin.text(std::string(hf::kBaseModel) + hf::kQuantizationOf);
  const WeightFormat format = hf::format_named(quantization);
  if (!is_quantised(format)) return;
  // A base that is stored in NF4 needs no setting.
  if (hf::is_stored_in_nf4(origin.text(std::string(hf::kBaseModel) + hf::kConfigOf))) return;
  for (const char* key : kFormatKeys) {
    const bool setting = format_sets(settings.format, key);
    if (setting == format_sets(format, key) || !settings.given_format_keys.contains(key)) continue;
    throw InputError(
        "{} is {}, but the adapter in {} was trained on a base in {}. Remove the key. To add the adapter to the "
        "original weights, run preftune-merge on it with --merge_lora --merge_base original.",
        key, setting, adapter.string(), quantization);
  }
  settings.format = format;
}

void check_base_is_as_trained(const parallel::World& world, const hf::RunIdentity& origin, ModelSource& source) {
  const std::string role = hf::kBaseModel;
  hf::RunIdentity now;
  if (origin.has(role)) now.entries[role] = source.fingerprint(world);
  world.run_and_agree([&] {
    now.entries[role + hf::kConfigOf] = hf::canonical_config(source.stored_config);
    if (origin.has(role + hf::kSampleOf)) now.entries[role + hf::kSampleOf] = source.weights->sample_fingerprint();
    const std::vector<hf::IdentityChange> changes = origin.changes_to(now);
    if (changes.empty()) return;
    std::string way_out;
    for (const char* record : {hf::kSampleFingerprintFile, hf::kModelRecordFile}) {
      if (is_here(source.adapter_folder / record))
        way_out = fmt::format(" To put the adapter on another model on purpose, remove {} from its folder.", record);
    }
    if (const auto earlier = std::filesystem::path(source.name) / fmt::format("{}model", io::kEarlierPrefix);
        is_folder(earlier))
      way_out = fmt::format(" It may be {}.{}", earlier.string(), way_out);
    throw InputError(
        "{}: the adapter in {} was trained with {}. Give that model as model_name_or_path, and the adapter as "
        "lora_model_dir.{}",
        source.name, source.adapter_folder.string(), describe(changes), way_out);
  });
}

}  // namespace preftune::load
