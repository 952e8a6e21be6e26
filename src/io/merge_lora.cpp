#include "io/merge_lora.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "io/adapter.h"
#include "io/hub.h"
#include "io/merge.h"
#include "io/merged_weights.h"
#include "io/special_tokens.h"

namespace preftune {
namespace fs = std::filesystem;
namespace {

using nlohmann::ordered_json;

constexpr const char* kTiedKey = "tie_word_embeddings";
constexpr const char* kFingerprintFile = "base_fingerprint.txt";

ordered_json config_of(const ModelFiles& files, const fs::path& folder) {
  ordered_json config = ordered_json::parse(files.at(kConfigFile), nullptr, false);
  if (config.is_object()) return config;
  throw InputError("{}: its config.json is not a JSON object. Download or copy it again.", folder.string());
}

std::string type_of(const ordered_json& config) {
  const ordered_json type = config.value("model_type", ordered_json());
  return type.is_string() ? type.get<std::string>() : "";
}

fs::path find_base(const AdapterConfig& adapter, const std::string& trained_on, const LoraMergeSettings& settings) {
  if (!settings.base_model.empty()) {
    const std::string revision = settings.base_model == adapter.base_model ? adapter.revision : "";
    return resolve_model(settings.base_model, revision, ModelParts::kAll);
  }
  if (is_folder(trained_on)) return trained_on;
  constexpr std::string_view kAdvice = "Say where it is with --model_name_or_path.";
  if (adapter.base_model.empty()) throw InputError("The adapter does not name its base model. {}", kAdvice);
  try {
    return resolve_model(adapter.base_model, adapter.revision, ModelParts::kAll);
  } catch (const InputError& failure) {
    throw InputError("The adapter's base model was not found. {}\n{}", kAdvice, failure.what());
  }
}

struct Base {
  Base(const fs::path& path, const LoraMergeSettings& settings)
      : folder(path),
        files(read_model_files(path)),
        config(config_of(files, path)),
        family(settings.outline_of(type_of(config))),
        weights(path) {}

  // By the base's config.json, or by the tuned model's.
  bool is_tied(const ordered_json& by) const { return by.value(kTiedKey, ordered_json(family.tied_head)) == true; }

  MergePlan plan(const AdapterConfig& adapter, std::vector<TensorInfo> trained) const {
    const bool open_assistant = type_of(config) == kOpenAssistantType;
    const std::string score = std::string(open_assistant ? kOpenAssistantHead : kScoreHead) + ".weight";
    return {.base_name = folder.string(),
            .trained = std::move(trained),
            .scale = adapter.scale(),
            .embedding = family.embedding + ".weight",
            .head = family.head + ".weight",
            .score = adapter.for_rewards ? score : ""};
  }

  fs::path folder;
  ModelFiles files;
  ordered_json config;
  FamilyOutline family;
  ModelWeights weights;
};

// The adapter's shapes alone would let a deeper model pass, or one that differs in a layer that is not adapted.
void check_same_network(const Base& base, const ordered_json& tuned) {
  for (const char* key : {"model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
                          "num_key_value_heads", "head_dim", "num_local_experts"}) {
    if (!base.config.contains(key) || !tuned.contains(key) || base.config.at(key) == tuned.at(key)) continue;
    throw InputError("{}: has {} {}, but the adapter was trained with {}. Give that model with --model_name_or_path.",
                     base.folder.string(), key, base.config.at(key).dump(), tuned.at(key).dump());
  }
}

// A base that is named may be meant to differ, as a model's original does from its quantised copy.
void check_same_values(const Base& base, const std::string& recorded, const LoraMergeSettings& settings) {
  if (recorded.empty() || !settings.fingerprint_of || recorded.starts_with(settings.fingerprint_of(base.folder)))
    return;
  const std::string fault =
      fmt::format("{}: has other weights than the model on which the adapter was trained.", base.folder.string());
  if (settings.base_model.empty()) {
    throw InputError("{} Give that model with --model_name_or_path, or this one to merge into it all the same.", fault);
  }
  log_warning("{} The merged model will differ from the trained one.", fault);
}

// The number of tokens for which the merged embedding and head have rows.
int64_t vocabulary_of(const std::vector<TensorInfo>& tensors, const MergePlan& plan) {
  const int64_t tokens = std::ranges::find(tensors, plan.embedding, &TensorInfo::name)->rows();
  const auto head = std::ranges::find(tensors, plan.head, &TensorInfo::name);
  if (head == tensors.end() || head->rows() == tokens) return tokens;
  throw InputError(
      "{}: with the adapter, {} has {} rows and {} has {}. Give the model that the adapter was trained on, with "
      "--model_name_or_path.",
      plan.base_name, plan.embedding, tokens, plan.head, head->rows());
}

void refuse_quantised_base(const fs::path& source, const LoraMergeSettings& settings) {
  if (settings.base != MergeBase::kQuantised) return;
  throw InputError("{}: merge_base is quantized, but only a QLoRA checkpoint says what was quantised. Leave it out.",
                   source.string());
}

ModelFiles as_plain_model(ModelFiles files, ordered_json config) {
  config.erase("quantization_config");
  files[kConfigFile] = config.dump(2) + "\n";
  files.erase(kAdapterConfigFile);
  return files;
}

// A PEFT folder has no config.json, so what training wrote there is worked out again.
void make_reward_model(ModelFiles& files, const FamilyOutline& family, const fs::path& tokenizer_folder,
                       int64_t vocabulary) {
  describe_as_reward_model(files, family);
  if (!files.contains(kTokenizerFile)) return;
  const Tokenizer tokenizer(tokenizer_folder);
  const std::optional<ChatTemplate> chat_template = ChatTemplate::from_folder(tokenizer_folder, tokenizer);
  settle_padding(files, tokenizer, chat_template ? &*chat_template : nullptr, vocabulary);
}

void log_base(const Base& base, const MergePlan& plan) {
  const auto is_stored_quantised = [&](const TensorInfo& tensor) { return base.weights.is_quantised(tensor.name); };
  const char* which = "the original weights";
  if (std::ranges::any_of(base.weights.tensors(), is_stored_quantised)) which = "the dequantised weights";
  if (!plan.quantised.empty()) which = "the dequantised NF4 weights, as in training,";
  log_info("merging the adapter into {} of {}", which, base.folder.string());
}

}  // namespace

ModelFiles with_base_fingerprint(ModelFiles files, const std::string& fingerprint) {
  if (files.contains(kAdapterConfigFile) && !fingerprint.empty()) files[kFingerprintFile] = fingerprint + "\n";
  return files;
}

std::string base_fingerprint_in(const fs::path& adapter) {
  return is_here(adapter / kFingerprintFile) ? read_file(adapter / kFingerprintFile) : "";
}

void merge_lora_checkpoint(const Checkpoint& checkpoint, const fs::path& out, const LoraMergeSettings& settings) {
  const CheckpointState& state = checkpoint.state();
  if (!holds_adapter(checkpoint) || !state.model_files.contains(kConfigFile)) {
    throw InputError("{}: holds a whole model, not an adapter. Leave out --merge_lora.", checkpoint.folder().string());
  }
  const auto note = [&](const char* name) { return state.notes.contains(name) ? state.notes.at(name) : ""; };
  if (note(kNf4Note).empty()) refuse_quantised_base(checkpoint.folder(), settings);
  const AdapterConfig adapter =
      parse_adapter_config(state.model_files.at(kAdapterConfigFile), checkpoint.folder().string());
  const ordered_json config = config_of(state.model_files, checkpoint.folder());
  Base base(find_base(adapter, note(kBaseFolderNote), settings), settings);
  check_same_network(base, config);

  MergePlan plan = base.plan(adapter, checkpoint.tensors(kWeightsSection));
  // A base that is given in place of the first may store its head.
  plan.head_from_embedding = !note(kBaseTiedHeadNote).empty() && base.is_tied(base.config);
  plan.tied = base.is_tied(config);
  if (settings.base != MergeBase::kOriginal) {
    std::istringstream names(note(kNf4TensorsNote));
    plan.quantised.insert(std::istream_iterator<std::string>(names), {});
    plan.double_quantised = note(kNf4Note) == "double";
  }
  const std::unique_ptr<TensorSource> trained = checkpoint.section(kWeightsSection);
  MergedWeights merged(base.weights, *trained, plan);
  const std::vector<TensorInfo> tensors = merged.tensors();
  const int64_t tokens = vocabulary_of(tensors, plan);
  if (config.contains("vocab_size") && config.at("vocab_size") != tokens) {
    throw InputError(
        "{}: has {} tokens, but the adapter was trained with {}. Give that model with --model_name_or_path.",
        base.folder.string(), tokens, config.at("vocab_size").dump());
  }
  check_same_values(base, note(kBaseModelNote), settings);
  std::vector<MergeInput> inputs = inputs_of(checkpoint);
  inputs.push_back({base.folder, "the base model"});
  log_base(base, plan);
  write_merged(merged, tensors, as_plain_model(state.model_files, config), inputs, out,
               settings.dtype.value_or(base.weights.dtype()));
}

void merge_lora_folder(const fs::path& folder, const fs::path& out, const LoraMergeSettings& settings) {
  AdapterFolder adapter(folder);
  refuse_quantised_base(folder, settings);
  Base base(find_base(adapter.config(), "", settings), settings);

  MergePlan plan = base.plan(adapter.config(), adapter.tensors());
  // PEFT trains a copy of a module that it saves whole, so a change to either of two tied matrices parts them.
  const std::string head_factor = plan.head.substr(0, plan.head.rfind('.')) + std::string(kLoraASuffix);
  const bool parts_them =
      plan.score.empty() && std::ranges::any_of(plan.trained, [&](const TensorInfo& tensor) {
        return tensor.name == plan.embedding || tensor.name == plan.head || tensor.name == head_factor;
      });
  plan.tied = base.is_tied(base.config) && !parts_them;
  plan.head_from_embedding = base.is_tied(base.config) && parts_them;
  MergedWeights merged(base.weights, adapter, plan);
  const std::vector<TensorInfo> tensors = merged.tensors();

  ordered_json config = base.config;
  const int64_t tokens = vocabulary_of(tensors, plan);
  config["vocab_size"] = tokens;
  if (plan.head_from_embedding) config[kTiedKey] = false;
  ModelFiles files = as_plain_model(base.files, config);
  adopt_tokenizer(files, folder);
  if (fs::exists(folder / kGenerationFile)) files[kGenerationFile] = read_file(folder / kGenerationFile);
  if (!plan.score.empty())
    make_reward_model(files, base.family, fs::exists(folder / kTokenizerFile) ? folder : base.folder, tokens);
  check_same_values(base, base_fingerprint_in(folder), settings);
  log_base(base, plan);
  write_merged(merged, tensors, files, {{folder, "the adapter"}, {base.folder, "the base model"}}, out,
               settings.dtype.value_or(base.weights.dtype()));
}

}  // namespace preftune
