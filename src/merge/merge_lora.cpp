#include "merge/merge_lora.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "hf/adapter.h"
#include "hf/fingerprint.h"
#include "hf/model_config.h"
#include "hf/model_json.h"
#include "hf/resolve_model.h"
#include "hf/rounding_loss.h"
#include "hf/sample_fingerprint.h"
#include "hf/special_tokens.h"
#include "merge/merge.h"
#include "merge/merged_weights.h"

namespace preftune::merge {
namespace fs = std::filesystem;
namespace {

using nlohmann::ordered_json;

ordered_json config_of(const hf::ModelFiles& files, const fs::path& folder) {
  ordered_json config = ordered_json::parse(files.at(hf::kConfigFile), nullptr, false);
  if (config.is_object()) return config;
  throw InputError("{}: its config.json is not a JSON object. Download or copy it again.", folder.string());
}

fs::path find_base(const hf::AdapterConfig& adapter, const std::string& trained_on, const LoraMergeSettings& settings) {
  if (!settings.base_model.empty()) {
    const std::string revision = settings.base_model == adapter.base_model ? adapter.revision : "";
    return hf::resolve_model(settings.base_model, revision, hf::ModelParts::kAll);
  }
  if (is_folder(trained_on)) return trained_on;
  constexpr std::string_view kAdvice = "Say where it is with --model_name_or_path.";
  if (adapter.base_model.empty()) throw InputError("The adapter does not name its base model. {}", kAdvice);
  try {
    return hf::resolve_model(adapter.base_model, adapter.revision, hf::ModelParts::kAll);
  } catch (const InputError& failure) {
    throw InputError("The adapter's base model was not found. {}\n{}", kAdvice, failure.what());
  }
}

struct Base {
  explicit Base(const fs::path& path)
      : folder(path),
        files(hf::read_model_files(path)),
        config(config_of(files, path)),
        family(hf::family_in(files)),
        weights(path, family.weights) {
    if (is_tied()) weights.check_head_is_tied(family.names.head + ".weight", family.names.embedding + ".weight");
  }

  bool is_tied() const { return hf::ties_head(files); }
  spec::ModelSpec model() const {
    return hf::parse_model_config(files.at(hf::kConfigFile), (folder / hf::kConfigFile).string());
  }

  MergePlan plan(const hf::AdapterConfig& adapter, std::vector<TensorInfo> trained) const {
    const bool open_assistant = hf::model_type_in(config) == hf::kOpenAssistantType;
    const std::string score = std::string(open_assistant ? hf::kOpenAssistantHead : spec::kScoreHead) + ".weight";
    return {.base_name = folder.string(),
            .trained = std::move(trained),
            .scale = adapter.scale(),
            .embedding = family.names.embedding + ".weight",
            .head = family.names.head + ".weight",
            .per_layer_embedding = family.names.per_layer_embedding + ".weight",
            .score = adapter.for_rewards ? score : ""};
  }

  fs::path folder;
  hf::ModelFiles files;
  ordered_json config;
  hf::Family family;
  hf::ModelWeights weights;
};

// The adapter's shapes alone would let a deeper model pass, or one that differs in a layer that is not adapted.
void check_same_network(const Base& base, ordered_json tuned_config) {
  ordered_json base_config = base.config;
  const ordered_json& given = hf::text_config_in(base_config);
  const ordered_json& tuned = hf::text_config_in(tuned_config);
  for (const char* key :
       {"model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
        "num_key_value_heads", "head_dim", "num_local_experts", "num_experts", "moe_intermediate_size"}) {
    if (!given.contains(key) || !tuned.contains(key) || given.at(key) == tuned.at(key)) continue;
    throw InputError("{}: has {} {}, but the adapter was trained with {}. Give that model with --model_name_or_path.",
                     base.folder.string(), key, given.at(key).dump(), tuned.at(key).dump());
  }
}

// `was_stored_quantised`: the base in training was a folder that bitsandbytes had quantised. A user who asks for the
// original weights, and names them, then means another folder.
void check_same_base(Base& base, const hf::RunIdentity& then, bool was_stored_quantised,
                     const LoraMergeSettings& settings, std::string_view way_out) {
  if (was_stored_quantised && settings.base == MergeBase::kOriginal && !settings.base_model.empty()) return;
  const std::string role = hf::kBaseModel;
  hf::RunIdentity now{{{role + hf::kConfigOf, hf::canonical_config(base.files.at(hf::kConfigFile))}}};
  if (then.has(role + hf::kSampleOf))
    now.entries[role + hf::kSampleOf] = hf::sample_fingerprint(base.weights, base.model());
  if (then.has(role)) {
    const std::string tied_head = base.is_tied() ? base.family.names.head + ".weight" : "";
    now.entries[role] = hf::WeightsFingerprint(base.weights, tied_head).compute();
  }
  const std::vector<hf::IdentityChange> changes = then.changes_to(now);
  if (changes.empty()) return;
  throw InputError(
      "{}: the adapter was trained with {}. Give that model with --model_name_or_path. To put the adapter on another "
      "model on purpose, {}.",
      base.folder.string(), hf::describe(changes), way_out);
}

DType dtype_of_sum(MergedWeights& merged, const Base& base, const LoraMergeSettings& settings) {
  if (settings.dtype) {
    hf::announce_rounding(*settings.dtype);
    return *settings.dtype;
  }
  const DType input = base.weights.dtype();
  if (input == DType::kFp32 || merged.keeps_update_in(input)) return input;
  hf::announce_widening(input);
  return DType::kFp32;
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
  throw InputError("{}: merge_base is quantized, but this is not a QLoRA adapter of preftune's. Leave it out.",
                   source.string());
}

hf::ModelFiles as_plain_model(hf::ModelFiles files, ordered_json config) {
  config.erase("quantization_config");
  files[hf::kConfigFile] = config.dump(2) + "\n";
  files.erase(hf::kAdapterConfigFile);
  return files;
}

// A PEFT folder has no config.json, so what training wrote there is worked out again.
void make_reward_model(hf::ModelFiles& files, const fs::path& tokenizer_folder, int64_t vocabulary) {
  hf::describe_as_reward_model(files);
  if (!files.contains(hf::kTokenizerFile)) return;
  const text::Tokenizer tokenizer(tokenizer_folder);
  const std::optional<text::ChatTemplate> chat_template = text::ChatTemplate::from_folder(tokenizer_folder, tokenizer);
  hf::settle_padding(files, tokenizer, chat_template ? &*chat_template : nullptr, vocabulary);
}

// An edit of the adapter's settings or tokenizer is honoured, but the result is then no longer the run's model.
hf::ModelRecord record_of_merge(const fs::path& folder, const hf::RunIdentity& identity,
                                const std::optional<hf::ModelRecord>& record) {
  if (!record) return {identity};
  const std::vector<std::string> changed = record->changed_in(folder);
  if (changed.empty()) return {.identity = identity, .step = record->step, .card = record->card};
  log_warning("{}: edited since training: {}. The merge follows the edits, so it may differ from the trained model.",
              folder.string(), fmt::join(changed, ", "));
  return {};
}

void log_base(const Base& base, const MergePlan& plan) {
  const auto is_stored_quantised = [&](const TensorInfo& tensor) {
    return base.weights.is_quantised(tensor.name) || base.weights.is_in_mxfp4(tensor.name);
  };
  const char* which = "the original weights";
  if (std::ranges::any_of(base.weights.tensors(), is_stored_quantised)) which = "the dequantized weights";
  if (!plan.quantised.empty())
    which = plan.format == WeightFormat::kInt8 ? "the dequantized 8-bit weights, as in training,"
                                               : "the dequantized NF4 weights, as in training,";
  log_info("merging the adapter into {} of {}", which, base.folder.string());
}

}  // namespace

std::map<std::string, std::string> quantisation_notes(WeightFormat format, const std::vector<TensorInfo>& tensors) {
  if (tensors.empty()) return {};
  std::string names;
  for (const TensorInfo& tensor : tensors) names += (names.empty() ? "" : " ") + tensor.name;
  if (format == WeightFormat::kInt8) return {{kInt8TensorsNote, names}};
  return {{kNf4Note, format == WeightFormat::kNf4Double ? "double" : "single"}, {kNf4TensorsNote, names}};
}

void merge_lora_checkpoint(const checkpoint::Checkpoint& checkpoint, const fs::path& out,
                           const LoraMergeSettings& settings) {
  const checkpoint::CheckpointState& state = checkpoint.state();
  if (!holds_adapter(checkpoint) || !state.model_files.contains(hf::kConfigFile)) {
    throw InputError("{}: holds a whole model, not an adapter. Leave out --merge_lora.", checkpoint.folder().string());
  }
  const auto note = [&](const char* name) { return state.notes.contains(name) ? state.notes.at(name) : ""; };
  const bool in_8_bits = !note(kInt8TensorsNote).empty();
  if (note(kNf4Note).empty() && !in_8_bits) refuse_quantised_base(checkpoint.folder(), settings);
  const hf::AdapterConfig adapter =
      hf::parse_adapter_config(state.model_files.at(hf::kAdapterConfigFile), checkpoint.folder().string());
  ordered_json config = config_of(state.model_files, checkpoint.folder());
  Base base(find_base(adapter, note(kBaseFolderNote), settings));
  check_same_network(base, config);

  MergePlan plan = base.plan(adapter, checkpoint.tensors(checkpoint::kWeightsSection));
  // A base that is given in place of the first may store its head.
  plan.head_from_embedding = !note(kBaseTiedHeadNote).empty() && base.is_tied();
  plan.tied = hf::ties_head(state.model_files);
  if (settings.base != MergeBase::kOriginal) {
    std::istringstream names(note(in_8_bits ? kInt8TensorsNote : kNf4TensorsNote));
    plan.quantised.insert(std::istream_iterator<std::string>(names), {});
    plan.format = in_8_bits                    ? WeightFormat::kInt8
                  : note(kNf4Note) == "double" ? WeightFormat::kNf4Double
                                               : WeightFormat::kNf4;
  }
  const std::unique_ptr<TensorSource> trained = checkpoint.section(checkpoint::kWeightsSection);
  MergedWeights merged(base.weights, *trained, plan);
  const std::vector<TensorInfo> tensors = merged.tensors();
  const int64_t tokens = vocabulary_of(tensors, plan);
  if (const ordered_json& text = hf::text_config_in(config);
      text.contains("vocab_size") && text.at("vocab_size") != tokens) {
    throw InputError(
        "{}: has {} tokens, but the adapter was trained with {}. Give that model with --model_name_or_path.",
        base.folder.string(), tokens, text.at("vocab_size").dump());
  }
  std::vector<MergeInput> inputs = inputs_of(checkpoint);
  inputs.push_back({base.folder, "the base model"});
  const MergeTarget target(out, inputs, settings.overwrites);
  const hf::RunIdentity identity = hf::RunIdentity::of_notes(state.notes);
  check_same_base(
      base, identity, config.contains("quantization_config"), settings,
      fmt::format("write its folder first, without --merge_lora, and remove {} from it", hf::kModelRecordFile));
  log_base(base, plan);
  write_merged(merged, tensors, as_plain_model(state.model_files, config),
               hf::ModelRecord::of_notes(state.notes, state.step), target, dtype_of_sum(merged, base, settings),
               &base.weights);
}

void merge_lora_folder(const fs::path& folder, const fs::path& out, const LoraMergeSettings& settings) {
  hf::AdapterFolder adapter(folder);
  const hf::RunIdentity identity = hf::identity_of_adapter(folder);
  const WeightFormat format = hf::format_named(identity.text(std::string(hf::kBaseModel) + hf::kQuantizationOf));
  const bool is_qlora = is_quantised(format);
  if (!is_qlora) refuse_quantised_base(folder, settings);
  Base base(find_base(adapter.config(), hf::holds_whole_model(folder) ? folder.string() : "", settings));
  adapter.fit_to(base.family.weights);

  MergePlan plan = base.plan(adapter.config(), adapter.tensors());
  // PEFT trains a copy of a module that it saves whole, so a change to either of two tied matrices parts them.
  const std::string head_factor = plan.head.substr(0, plan.head.rfind('.')) + std::string(hf::kLoraASuffix);
  const bool parts_them =
      plan.score.empty() && std::ranges::any_of(plan.trained, [&](const TensorInfo& tensor) {
        return tensor.name == plan.embedding || tensor.name == plan.head || tensor.name == head_factor;
      });
  plan.tied = base.is_tied() && !parts_them;
  plan.head_from_embedding = base.is_tied() && parts_them;
  if (is_qlora && settings.base != MergeBase::kOriginal && !hf::is_stored_in_nf4(base.files.at(hf::kConfigFile))) {
    for (const std::string& module : base.model().projections()) plan.quantised.insert(module + ".weight");
    plan.format = format;
  }
  MergedWeights merged(base.weights, adapter, plan);
  const std::vector<TensorInfo> tensors = merged.tensors();

  const int64_t tokens = vocabulary_of(tensors, plan);
  hf::ModelFiles files = as_plain_model(base.files, base.config);
  hf::set_vocabulary_size(files, tokens);
  if (plan.head_from_embedding) hf::untie_head(files);
  hf::adopt_tokenizer(files, folder);
  if (fs::exists(folder / hf::kGenerationFile)) files[hf::kGenerationFile] = read_file(folder / hf::kGenerationFile);
  if (!plan.score.empty())
    make_reward_model(files, fs::exists(folder / hf::kTokenizerFile) ? folder : base.folder, tokens);
  const MergeTarget target(out, {{folder, "the adapter"}, {base.folder, "the base model"}}, settings.overwrites);
  const std::optional<hf::ModelRecord> record = hf::ModelRecord::in(folder);
  const std::string config_then = identity.text(std::string(hf::kBaseModel) + hf::kConfigOf);
  check_same_base(base, identity, hf::is_stored_in_nf4(config_then), settings,
                  fmt::format("remove {} from its folder", record ? hf::kModelRecordFile : hf::kSampleFingerprintFile));
  log_base(base, plan);
  write_merged(merged, tensors, files, record_of_merge(folder, identity, record), target,
               dtype_of_sum(merged, base, settings), &base.weights);
}

}  // namespace preftune::merge
