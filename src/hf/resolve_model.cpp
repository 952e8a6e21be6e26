#include "hf/resolve_model.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/paths.h"
#include "hf/adapter.h"
#include "hf/model_files.h"
#include "hf/model_weights.h"
#include "hub/snapshot.h"

namespace preftune::hf {
namespace fs = std::filesystem;
namespace {

// tokenizer.json holds all that these do, so nothing reads them, and other programs often leave them out.
constexpr std::array kSpareVocabularies{"tokenizer.model", "vocab.json", "merges.txt"};

std::set<std::string> shards_in(const fs::path& index) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : read_weights_index(index)) shards.insert(shard);
  return shards;
}

// Makes sure that a snapshot holds some parts of a model.
class ModelSnapshot {
 public:
  ModelSnapshot(const std::string& name, const std::string& revision, hub::HubUse use)
      : name_(name), snapshot_(name, revision, hub::kHubModel, use) {}

  fs::path with(ModelParts parts) {
    if (snapshot_.listing()) {
      complete(parts);
    } else {
      check_unlisted(parts);
    }
    // Compute nodes that have no network must keep the commit whose weights they have.
    if (parts == ModelParts::kAll || !snapshot_.has_ref()) snapshot_.update_ref();
    return snapshot_.folder();
  }

 private:
  bool offers(const std::string& file) const { return !snapshot_.knows_absent(file); }
  bool offers_adapter() const { return offers(kAdapterConfigFile) && offers(kAdapterWeightsFile); }

  void complete(ModelParts parts) {
    check_offer(parts);
    if (offers_adapter()) snapshot_.get(kAdapterConfigFile);
    for (const auto& [file, bytes] : snapshot_.listing().value()) {
      if (parts == ModelParts::kConfig ? file != kConfigFile : !is_model_file(file)) continue;
      if (snapshot_.can_download() || std::ranges::count(kSpareVocabularies, file) == 0) snapshot_.get(file);
    }
    for (const char* file : kModelFileNames) {
      if (!offers(file)) snapshot_.mark_absent(file);
    }
    if (parts != ModelParts::kAll) return;
    if (offers_adapter()) snapshot_.get(kAdapterWeightsFile);
    for (const WeightsFile& file : kWeightsFiles) {
      if (offers(file.name)) return get_weights(file);
      snapshot_.mark_absent(file.name);
    }
  }

  void check_offer(ModelParts parts) const {
    if (offers_adapter()) return;
    if (!offers(kConfigFile)) {
      throw InputError(
          "{}: has no config.json, nor {} with {}. Give a model in the format of transformers, or an adapter in "
          "PEFT's.",
          name_, kAdapterConfigFile, kAdapterWeightsFile);
    }
    if (parts == ModelParts::kAll &&
        std::ranges::none_of(kWeightsFiles, [&](const WeightsFile& file) { return offers(file.name); })) {
      throw InputError(
          "{}: has no safetensors or PyTorch weights at revision {}. Give a revision that has, or load the model in "
          "transformers and call save_pretrained.",
          name_, snapshot_.revision());
    }
  }

  void get_weights(const WeightsFile& file) {
    const fs::path path = snapshot_.get(file.name);
    if (!file.is_index) return;
    const std::set<std::string> shards = shards_in(path);
    for (const std::string& shard : shards) {
      if (!offers(shard)) throw InputError("{}: lacks {}, which its index lists. Give another revision.", name_, shard);
    }
    for (const std::string& shard : shards) snapshot_.get(shard);
  }

  bool has_text(const char* file, std::string_view text) const {
    return snapshot_.holds(file) && read_file(snapshot_.folder() / file).find(text) != std::string::npos;
  }

  // Without a listing, each file that bears on the result must be there, or be marked as absent. transformers leaves
  // such a mark for each that it has looked for in vain.
  void check_unlisted(ModelParts parts) {
    const auto require_settled = [&](const char* file) {
      if (!snapshot_.holds(file) && offers(file))
        snapshot_.refuse_as_incomplete(fmt::format("{} is not there, and the model may have one", file));
    };
    const bool has_adapter = snapshot_.holds(kAdapterConfigFile);
    if (!has_adapter) snapshot_.get(kConfigFile);
    if (parts == ModelParts::kConfig) return;
    require_settled(kTokenizerConfigFile);
    require_settled(kTokenizerFile);
    if (snapshot_.holds(kTokenizerFile)) {
      if (!has_text(kTokenizerConfigFile, "\"chat_template\"") && !snapshot_.holds(kJsonTemplateFile))
        require_settled(kTemplateFile);
      if (snapshot_.holds(kTokenizerConfigFile) && !has_text(kTokenizerConfigFile, "\"eos_token\""))
        require_settled(kSpecialTokensFile);
    }
    if (parts == ModelParts::kTokenizer) return;
    if (has_text(kConfigFile, "ForCausalLM")) require_settled(kGenerationFile);  // It names the end tokens.
    if (has_adapter) snapshot_.get(kAdapterWeightsFile);
    if (!snapshot_.holds(kConfigFile)) return;
    for (const WeightsFile& file : kWeightsFiles) {
      if (snapshot_.holds(file.name)) return get_weights(file);
    }
    // Some adapters come with their base's config.json.
    if (!has_adapter) snapshot_.refuse_as_incomplete("it has no weights");
    for (const WeightsFile& file : kWeightsFiles) require_settled(file.name);
  }

  std::string name_;
  hub::HubSnapshot snapshot_;
};

}  // namespace

fs::path fetch_model(const std::string& name, const std::string& revision) {
  return ModelSnapshot(name, revision, hub::HubUse::kAlways).with(ModelParts::kAll);
}

std::optional<fs::path> find_model(const std::string& name_or_path, ModelParts parts) {
  if (is_folder(name_or_path)) return name_or_path;
  try {
    return ModelSnapshot(name_or_path, "", hub::HubUse::kNever).with(parts);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

fs::path resolve_model(const std::string& name_or_path, const std::string& revision, ModelParts parts) {
  fs::path path = name_or_path;
  if (is_folder(path)) return path;
  if (is_here(path)) {
    throw InputError("{}: is a file. Give the folder that holds the model's config.json.", name_or_path);
  }
  if (!hub::is_repository_name(name_or_path)) throw InputError("{}: no such folder. Check the path.", name_or_path);
  if (is_folder(path.parent_path()) && !hub::is_in_hub_cache(name_or_path, hub::kHubModel)) {
    throw InputError("{0}: no such folder. Check the path or, if this is a name on the hub, run `preftune fetch {0}`.",
                     name_or_path);
  }
  return ModelSnapshot(name_or_path, revision, hub::HubUse::kIfReachable).with(parts);
}

}  // namespace preftune::hf
