#include "load/model_source.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/manifest.h"
#include "hf/expert_fuser.h"
#include "hf/fingerprint.h"
#include "hf/model_config.h"
#include "hf/model_record.h"
#include "hf/model_weights.h"
#include "load/adapter_origin.h"
#include "load/adapter_setup.h"
#include "load/encoder_setup.h"
#include "load/folder_files.h"
#include "load/head_setup.h"
#include "params/random_weights.h"

namespace preftune::load {
namespace {

namespace fs = std::filesystem;

// In caches of their own, hosts may have a branch at different commits. All take the first rank's.
fs::path resolve_together(const parallel::World& world, const std::string& name, const std::string& revision,
                          hf::ModelParts parts) {
  fs::path folder;
  world.on_first_rank([&] { folder = hf::resolve_model(name, revision, parts); });
  const std::string commit = world.all().broadcast_text(folder == name ? revision : folder.filename().string());
  world.run_and_agree([&] {
    if (folder.empty()) folder = hf::resolve_model(name, commit, parts);
  });
  return folder;
}

// For a plan, an adapter may be no more than its configuration.
struct ExistingAdapter {
  std::optional<hf::AdapterConfig> config;
  std::shared_ptr<hf::AdapterFolder> folder;
  fs::path path;
  hf::RunIdentity origin;

  const hf::AdapterConfig* get() const { return config ? &*config : nullptr; }
};

ExistingAdapter read_adapter(const fs::path& folder, hf::ModelParts parts) {
  if (parts == hf::ModelParts::kConfig && !fs::exists(folder / hf::kAdapterWeightsFile)) {
    const fs::path path = folder / hf::kAdapterConfigFile;
    return {hf::parse_adapter_config(read_file(path), path.string()), nullptr, folder, hf::identity_of_adapter(folder)};
  }
  auto adapter = std::make_shared<hf::AdapterFolder>(folder);
  return {adapter->config(), adapter, folder, hf::identity_of_adapter(folder)};
}

ExistingAdapter read_adapter(const checkpoint::Checkpoint& saved) {
  auto adapter = std::make_shared<hf::AdapterFolder>(saved.folder() / checkpoint::kModelFilesFolder,
                                                     saved.tensors(checkpoint::kWeightsSection),
                                                     saved.section(checkpoint::kWeightsSection));
  return {adapter->config(), adapter, saved.folder(), hf::RunIdentity::of_notes(saved.state().notes)};
}

// If the name is that of a checkpoint, `settings` comes to name the folder of its model's files.
std::optional<checkpoint::Checkpoint> open_checkpoint(const parallel::World& world, ModelSettings& settings) {
  std::optional<checkpoint::Checkpoint> saved;
  if (!settings.may_be_checkpoint) return saved;
  world.run_and_agree([&] {
    const fs::path folder = settings.name_or_path;
    if (!is_here(folder / checkpoint::kManifestFile) || !is_folder(folder / checkpoint::kModelFilesFolder)) return;
    if (settings.random_init)
      throw InputError("random_init is set, but {} is a checkpoint. Remove the key.", folder.string());
    saved.emplace(folder);
    settings.name_or_path = folder / checkpoint::kModelFilesFolder;
  });
  return saved;
}

// A job may be planned before the one that makes its adapter has run.
ExistingAdapter adapter_for_plan(LoraSettings& lora) {
  const std::optional<fs::path> folder = hf::find_model(lora.model_dir, hf::ModelParts::kConfig);
  if (folder && fs::exists(*folder / hf::kAdapterConfigFile)) return read_adapter(*folder, hf::ModelParts::kConfig);
  log_warning("lora_model_dir {} holds no adapter here, so the recipe's LoRA keys stand in for it.", lora.model_dir);
  lora.enabled = true;
  return {};
}

// Where the name is that of an adapter, `settings` comes to name its base. As in transformers, that is the folder
// itself if it is a local one that holds a model too.
ExistingAdapter open_adapter(const parallel::World& world, ModelSettings& settings, hf::ModelParts parts,
                             const std::optional<checkpoint::Checkpoint>& saved) {
  const fs::path named = resolve_together(world, settings.name_or_path, settings.revision, hf::ModelParts::kConfig);
  bool names_adapter = false;
  world.run_and_agree([&] {
    names_adapter = fs::exists(named / hf::kAdapterConfigFile);
    std::error_code absent;
    if (!names_adapter || settings.lora.model_dir.empty() || fs::equivalent(named, settings.lora.model_dir, absent))
      return;
    throw InputError(
        "model_name_or_path {} {} an adapter, and lora_model_dir names another. Name a folder that holds the base "
        "model alone.",
        settings.name_or_path, hf::holds_whole_model(named) ? "also holds" : "is");
  });
  ExistingAdapter adapter;
  if (!names_adapter && settings.lora.model_dir.empty()) return adapter;
  if (!names_adapter && parts == hf::ModelParts::kConfig) {
    world.run_and_agree([&] { adapter = adapter_for_plan(settings.lora); });
    return adapter;
  }

  const hf::ModelParts needed = parts == hf::ModelParts::kConfig ? parts : hf::ModelParts::kAll;
  const fs::path folder = names_adapter ? resolve_together(world, settings.name_or_path, settings.revision, needed)
                                        : resolve_together(world, settings.lora.model_dir, "", needed);
  world.run_and_agree([&] {
    adapter = saved && names_adapter ? read_adapter(*saved) : read_adapter(folder, parts);
    if (settings.tokenizer_name_or_path.empty() && fs::exists(folder / hf::kTokenizerFile))
      settings.tokenizer_name_or_path = folder;
    if (!names_adapter || (folder == settings.name_or_path && hf::holds_whole_model(folder))) return;
    settings.name_or_path = adapter.config->base_model;
    settings.revision = adapter.config->revision;
    if (fs::path(settings.name_or_path).is_absolute() && !fs::exists(settings.name_or_path)) {
      throw InputError("{}: its base model {} is gone. Give that as model_name_or_path, and this as lora_model_dir.",
                       folder.string(), settings.name_or_path);
    }
    if (!settings.name_or_path.empty()) return;
    throw InputError("{}: names no base model. Give that as model_name_or_path, and this as lora_model_dir.",
                     folder.string());
  });
  return adapter;
}

void set_up_lora(const ModelSettings& settings, const hf::AdapterConfig* existing, ModelSource& source) {
  spec::ModelSpec& config = source.config;
  hf::AdapterConfig& adapter = source.adapter.emplace(choose_adapter(settings.lora, config, existing));
  const bool is_local = fs::exists(settings.name_or_path);
  adapter.base_model = is_local ? fs::canonical(settings.name_or_path).string() : settings.name_or_path;
  adapter.revision = is_local || settings.revision == "main" ? "" : settings.revision;
  // PEFT refuses to load dropout on experts or routers, and dropout is no part of the weights.
  hf::AdapterConfig written = adapter;
  if (adapts_experts(adapter, config)) written.dropout = 0;
  const hf::WeightMap map = hf::family_in(source.files).weights;
  if (map.fuses_adapters()) hf::check_adapts_whole_layers(adapted_modules(adapter, config), config, map);
  // In PEFT a short name would match a vision tower's modules too.
  if (!map.pass_through.empty()) written.target_modules = adapted_modules(adapter, config);
  source.files[hf::kAdapterConfigFile] = hf::adapter_config_text(written);
  source.tuning.lora = {adapter.rank, static_cast<float>(adapter.scale()),
                        settings.dropout ? static_cast<float>(adapter.dropout) : 0,
                        spec::ModuleTargets(adapter.target_modules), adapter.modules_to_save};

  // PEFT trains a copy of a module that it saves, so a tied pair comes apart.
  source.untied = config.tied_head && std::ranges::any_of(adapter.modules_to_save, [&](const std::string& entry) {
                    return nn::is_saved(config.names.embedding, entry) || nn::is_saved(config.names.head, entry);
                  });
  if (source.untied) {
    config.tied_head = false;
    hf::untie_head(source.files);
  }
  for (const TensorInfo& tensor :
       source.loaded_adapter ? source.loaded_adapter->tensors() : std::vector<TensorInfo>{}) {
    if (tensor.name == config.names.embedding + ".weight" && tensor.rows() > config.vocabulary)
      source.resize_vocabulary(tensor.rows());
  }
}

void check_tuning(const ModelSettings& settings, const ModelSource& source) {
  const auto& given = settings.lora.given;
  if (!source.adapter && !given.empty()) {
    throw InputError("{} is set, but LoRA is off. Set use_peft, or remove the key.", *given.begin());
  }
  if (!settings.training) return;
  if (!source.adapter && is_quantised(source.tuning.format)) {
    const int bits = code_bits(source.tuning.format);
    throw InputError("{}-bit weights ({}) cannot be trained. Set use_peft, to train an adapter on them.", bits,
                     is_quantised(settings.format) ? fmt::format("load_in_{}bit", bits) : source.name);
  }
  if (settings.dropout && !source.config.dropout_key.empty()) {
    const std::string fault = fmt::format("{}: asks for {}, but only lora_dropout and residual_dropout are applied.",
                                          (source.folder / hf::kConfigFile).string(), source.config.dropout_key);
    if (settings.dropout_was_asked) throw InputError("{} Set that key to 0, or set disable_dropout.", fault);
    log_warning("{}", fault);
  }
  if (source.adapter && !settings.dropout && given.contains("lora_dropout") && source.adapter->dropout > 0) {
    log_warning("lora_dropout has no effect, because disable_dropout is true, as it is by default in TRL.");
  }
}

// Frozen experts are held in MXFP4, which would round any that are stored in another type.
void check_experts_are_in_mxfp4(const hf::ModelWeights& weights, const ModelSource& source) {
  for (const spec::LinearModule& module : source.config.linear_modules()) {
    const std::string name = module.name + ".weight";
    if (module.kind != spec::LinearModule::Kind::kExpert || !weights.has(name) || weights.is_in_mxfp4(name)) continue;
    throw InputError("{}: quant_method is mxfp4, but {} is not stored in MXFP4. Remove quantization_config.",
                     (source.folder / hf::kConfigFile).string(), name);
  }
}

// The weights of the norms that multiply by 1 + weight. A delta net's own norm never does.
std::set<std::string> offset_norm_weights(const spec::ModelSpec& model) {
  std::set<std::string> names;
  if (model.norm.kind.weight_offset == 0) return names;
  for (const std::string& module : model.norm_modules()) names.insert(module + ".weight");
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    if (const auto* net = std::get_if<spec::DeltaNetSpec>(&model.layers[layer].mixer))
      names.erase(model.block_prefix(layer) + net->norm + ".weight");
  }
  return names;
}

// `stored` comes to say whether the weights hold a score head, which config.json may be wrong about.
std::unique_ptr<TensorSource> open_base(const parallel::World& world, const ModelSettings& settings,
                                        spec::ModelSpec& stored, ModelSource& source) {
  const spec::ModelSpec& config = source.config;
  if (settings.random_init) {
    source.known_fingerprint = fmt::format("random, with seed {}", settings.seed);
    return std::make_unique<params::RandomWeights>(settings.seed, config.initial_deviation,
                                                   offset_norm_weights(config));
  }
  auto weights = std::make_unique<hf::ModelWeights>(source.folder, hf::family_in(source.files).weights);
  source.stored_type = weights->dtype();
  if (stored.tied_head && world.is_first())
    weights->check_head_is_tied(stored.names.head + ".weight", stored.names.embedding + ".weight");
  if (!config.has_token_head)
    stored.scalar_head = weights->has(config.scalar_head + ".weight") ? config.scalar_head : "";
  if (weights->has(config.names.head + ".weight")) stored.has_token_head = true;
  if (config.stored_expert_format()) check_experts_are_in_mxfp4(*weights, source);
  if (config.quantised) {
    // Quantising their values again gives the same codes and scales.
    source.tuning.keeps_float = [base = weights.get()](const std::string& module) {
      return !base->is_quantised(module + ".weight");
    };
    if (settings.format == WeightFormat::kNf4Double)
      log_warning("{} is already quantized, and its values are used as they are.", source.name);
  }
  return weights;
}

std::unique_ptr<TensorSource> open_base(const checkpoint::Checkpoint& saved, spec::ModelSpec& stored,
                                        ModelSource& source) {
  const std::vector<TensorInfo> tensors = saved.tensors(checkpoint::kWeightsSection);
  const std::string& score = source.config.scalar_head;
  if (!source.config.has_token_head)
    stored.scalar_head = std::ranges::count(tensors, score + ".weight", &TensorInfo::name) > 0 ? score : "";
  source.checkpoint_run = hf::RunIdentity::of_notes(saved.state().notes);
  source.known_fingerprint = fmt::format("a checkpoint of step {}", saved.state().step);
  return saved.section(checkpoint::kWeightsSection);
}

spec::ModelSpec parse_config(const fs::path& folder, const std::string& text) {
  return hf::parse_model_config(text, (folder / hf::kConfigFile).string());
}

// All that follows from config.json and the settings.
void configure(const ModelSettings& settings, ExistingAdapter& adapter, ModelSource& source) {
  if (adapter.folder) {
    adapter.folder->fit_to(hf::family_in(source.files).weights);
    adapter.config = adapter.folder->config();
  }
  const hf::AdapterConfig* existing = adapter.get();
  const spec::ModelSpec& config = source.config;
  source.stored_type = config.declared_type;
  if (config.quantised && settings.format == WeightFormat::kInt8)
    throw InputError("load_in_8bit is set, but {} is stored in 4 bits. Remove the key, or give the original model.",
                     source.name);
  source.tuning.format = config.quantised ? WeightFormat::kNf4 : settings.format;
  source.tuning.training = settings.training;
  // Whatever is written from such a model has its experts in floating point.
  if (config.stored_expert_format()) hf::describe_as_not_quantised(source.files);
  source.tuning.residual_dropout = static_cast<float>(settings.residual_dropout);
  set_up_heads(settings, source);
  if (settings.lora.enabled || existing != nullptr) set_up_lora(settings, existing, source);
  check_tuning(settings, source);
}

}  // namespace

hf::ModelWeights* ModelSource::stored_weights() const { return dynamic_cast<hf::ModelWeights*>(&weights->base()); }

data::LengthLimits ModelSource::within_positions(data::LengthLimits limits) const {
  if (limits.row < data::kNoLimit) return limits;
  const std::optional<int64_t> most = config.usable_positions();
  if (!most) throw InputError("{} has no max_position_embeddings to stand in for max_length. Set max_length.", name);
  limits.row = *most;
  if (limits.prompt >= limits.row) limits.prompt = limits.row / 2;
  return limits;
}

void ModelSource::check_length(int64_t tokens, std::string_view key) const {
  if (tokens <= config.longest_text.value_or(tokens)) return;
  throw InputError("{} uses dynamic or longrope scaling, which is supported up to {} tokens. Lower {} to that.", name,
                   *config.longest_text, key);
}

const std::string& ModelSource::fingerprint(const parallel::World& world) {
  if (!known_fingerprint.empty()) return known_fingerprint;
  const spec::ModelSpec& stored = weights->base_config();
  const hf::WeightsFingerprint hash(*stored_weights(), stored.tied_head ? stored.names.head + ".weight" : "");
  world.on_first_rank([&] { known_fingerprint = hash.cached().value_or(""); });
  known_fingerprint = world.all().broadcast_text(known_fingerprint);
  if (!known_fingerprint.empty()) return known_fingerprint;
  std::string part;
  world.run_and_agree([&] { part = hash.hash_part(world.rank(), world.size()); });
  const std::vector<std::string> parts = world.all().all_gather_text(part);
  world.on_first_rank([&] { known_fingerprint = hash.combine(parts); });
  return known_fingerprint = world.all().broadcast_text(known_fingerprint);
}

const char* ModelSource::quantization() const { return hf::quantization_of(tuning.format); }

ModelSettings ModelSource::reference_settings(ModelSettings reference) const {
  if (is_quantised(tuning.format) && !config.quantised) reference.format = tuning.format;
  return reference;
}

bool ModelSource::trains_embeddings() const {
  return std::ranges::all_of(config.embedding_modules(), [&](const std::string& module) {
    return tuning.role_of(module) == params::Role::kTrained;
  });
}

void ModelSource::resize_vocabulary(int64_t size) {
  config.vocabulary = size;
  if (auto& per_layer = config.per_layer_embedding) per_layer->vocabulary = std::max(per_layer->vocabulary, size);
  hf::set_vocabulary_size(files, size);
}

void ModelSource::make_room_for(int32_t largest) {
  if (largest < config.vocabulary) return;
  log_info("           the rows use added tokens, so the vocabulary grows from {} to {}", config.vocabulary,
           encoder->tokenizer().size());
  resize_vocabulary(encoder->tokenizer().size());
}

ModelSource open_model(const parallel::World& world, ModelSettings settings, hf::ModelParts parts) {
  ModelSource source;
  std::optional<checkpoint::Checkpoint> saved = open_checkpoint(world, settings);
  ExistingAdapter adapter = open_adapter(world, settings, parts, saved);
  if (saved && saved->state().model_files.contains(hf::kAdapterConfigFile)) saved.reset();  // It holds no base.
  world.run_and_agree([&] { quantise_as_trained(adapter.origin, adapter.path, settings); });
  source.loaded_adapter = adapter.folder;
  source.adapter_folder = adapter.path;
  source.adapter_origin = adapter.origin;
  source.name = saved ? saved->folder().string() : settings.name_or_path;
  // The configuration comes first, so that an unsupported model is refused before its weights are downloaded.
  source.folder = resolve_together(world, settings.name_or_path, settings.revision, hf::ModelParts::kConfig);
  world.run_and_agree([&] {
    source.files[hf::kConfigFile] = hf::read_config_file(source.folder);
    const spec::ModelSpec stored = source.config = parse_config(source.folder, source.files.at(hf::kConfigFile));
    if (parts != hf::ModelParts::kConfig) return;
    configure(settings, adapter, source);
    check_heads(settings, source, stored, adapter.get());
  });
  if (parts == hf::ModelParts::kConfig) return source;

  source.folder = resolve_together(world, settings.name_or_path, settings.revision,
                                   settings.random_init ? hf::ModelParts::kTokenizer : parts);
  source.tokenizer_folder =
      settings.tokenizer_name_or_path.empty()
          ? source.folder
          : resolve_together(world, settings.tokenizer_name_or_path, "", hf::ModelParts::kTokenizer);
  world.run_and_agree([&] {
    // A download may have brought a later commit, with another config.json.
    source.files = hf::read_model_files(source.folder);
    source.stored_config = source.files.at(hf::kConfigFile);
    spec::ModelSpec stored = source.config = parse_config(source.folder, source.stored_config);
    configure(settings, adapter, source);
    set_up_encoder(source.tokenizer_folder, settings, source);
    if (settings.training) mend_generation_config(source.files);
    if (parts != hf::ModelParts::kAll) return;
    std::unique_ptr<TensorSource> base =
        saved ? open_base(*saved, stored, source) : open_base(world, settings, stored, source);
    check_heads(settings, source, stored, adapter.get());
    if (settings.training && settings.heads == Heads::kReward) set_up_padding(source);
    source.weights = std::make_unique<StartingWeights>(std::move(base), stored, source.loaded_adapter, settings.seed);
  });
  if (parts == hf::ModelParts::kAll && source.loaded_adapter) check_base_is_as_trained(world, adapter.origin, source);
  return source;
}

}  // namespace preftune::load
