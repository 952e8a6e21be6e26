#include "train/model_source.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/temporary_folder.h"
#include "io/model_weights.h"
#include "params/random_weights.h"
#include "train/adapter_setup.h"
#include "train/folder_files.h"

namespace preftune {
namespace {

namespace fs = std::filesystem;

fs::path resolve_together(const World& world, const std::string& name, const std::string& revision, ModelParts parts) {
  fs::path folder;
  world.on_first_rank([&] { folder = resolve_model(name, revision, parts); });
  world.together([&] {
    if (folder.empty()) folder = resolve_model(name, revision, parts);
  });
  return folder;
}

// Where the name is that of an adapter, `settings` comes to name its base.
std::shared_ptr<AdapterFolder> open_adapter(const World& world, ModelSettings& settings) {
  const fs::path named = resolve_together(world, settings.name_or_path, settings.revision, ModelParts::kConfig);
  bool names_adapter = false;
  world.together([&] {
    names_adapter = fs::exists(named / kAdapterConfigFile) && !fs::exists(named / kConfigFile);
    if (!names_adapter || settings.lora.model_dir.empty()) return;
    throw InputError("model_name_or_path {} is an adapter, and lora_model_dir names another. Name the base model.",
                     settings.name_or_path);
  });
  if (!names_adapter && settings.lora.model_dir.empty()) return nullptr;

  const fs::path folder = names_adapter
                              ? resolve_together(world, settings.name_or_path, settings.revision, ModelParts::kAll)
                              : resolve_together(world, settings.lora.model_dir, "", ModelParts::kAll);
  std::shared_ptr<AdapterFolder> adapter;
  world.together([&] {
    adapter = std::make_shared<AdapterFolder>(folder);
    if (settings.tokenizer_name_or_path.empty() && fs::exists(folder / "tokenizer.json"))
      settings.tokenizer_name_or_path = folder;
    if (!names_adapter) return;
    settings.name_or_path = adapter->config().base_model;
    settings.revision = adapter->config().revision;
    if (!settings.name_or_path.empty()) return;
    throw InputError("{}: names no base model. Give that as model_name_or_path, and this as lora_model_dir.",
                     folder.string());
  });
  return adapter;
}

void resize_vocabulary(ModelSource& source, int64_t size) {
  source.config.vocabulary = size;
  set_config_number(source.files, "vocab_size", size);
}

void set_up_lora(const ModelSettings& settings, ModelSource& source) {
  ModelConfig& config = source.config;
  AdapterConfig& adapter = source.adapter.emplace(choose_adapter(settings.lora, config, source.loaded_adapter.get()));
  const bool is_local = fs::exists(settings.name_or_path);
  adapter.base_model = is_local ? fs::canonical(settings.name_or_path).string() : settings.name_or_path;
  adapter.revision = is_local || settings.revision == "main" ? "" : settings.revision;
  source.files[kAdapterConfigFile] = adapter_config_text(adapter);
  source.tuning.lora = {adapter.rank, static_cast<float>(adapter.scale()), static_cast<float>(adapter.dropout),
                        adapter.target_modules, adapter.modules_to_save};

  // PEFT trains a copy of a module that it saves, so a tied pair comes apart.
  source.untied = config.tied_head && std::ranges::any_of(adapter.modules_to_save, [&](const std::string& entry) {
                    return is_saved(config.names.embedding, entry) || is_saved(config.names.head, entry);
                  });
  if (source.untied) {
    config.tied_head = false;
    untie_config(source.files);
  }
  for (const TensorInfo& tensor :
       source.loaded_adapter ? source.loaded_adapter->tensors() : std::vector<TensorInfo>{}) {
    if (tensor.name == config.names.embedding + ".weight" && tensor.rows() > config.vocabulary)
      resize_vocabulary(source, tensor.rows());
  }
}

void check_tuning(const ModelSettings& settings, const ModelSource& source) {
  const auto& given = settings.lora.given;
  if (!source.adapter && !given.empty()) {
    throw InputError("{} is set, but LoRA is off. Set use_peft, or remove the key.", *given.begin());
  }
  if (!settings.training) return;
  if (!source.adapter && (settings.load_in_4bit || source.config.quantised)) {
    throw InputError("4-bit weights ({}) cannot be trained. Set use_peft, to train an adapter on them.",
                     settings.load_in_4bit ? "load_in_4bit" : source.name);
  }
  if (settings.dropout && !source.config.dropout_key.empty()) {
    throw InputError(
        "{}: asks for {}, and only LoRA's dropout is supported. Set that key to 0, or set disable_dropout.",
        (source.folder / kConfigFile).string(), source.config.dropout_key);
  }
  if (source.adapter && !settings.dropout && given.contains("lora_dropout") && source.adapter->dropout > 0) {
    log_warning("lora_dropout has no effect, because disable_dropout is true, as it is by default in TRL.");
  }
}

std::unique_ptr<RowEncoder> make_encoder(const fs::path& folder, const ModelSettings& settings, ModelSource& source) {
  Tokenizer tokenizer(folder);
  std::optional<ChatTemplate> chat_template;
  if (settings.chat_template.empty()) {
    chat_template = ChatTemplate::from_folder(folder, tokenizer);
    if (chat_template) keep_chat_template(source.files, *chat_template);
  } else {
    chat_template.emplace(read_file(settings.chat_template), settings.chat_template.string(), tokenizer);
    adopt_chat_template(source.files, *chat_template, tokenizer);
  }
  const ModelConfig& config = source.config;
  const bool can_grow = source.tuning.role_of(config.names.embedding) == Role::kTrained &&
                        source.tuning.role_of(config.names.head) == Role::kTrained;
  const int64_t vocabulary = can_grow ? std::max<int64_t>(config.vocabulary, tokenizer.size()) : config.vocabulary;
  const Tokens ends = end_tokens(source.files, tokenizer);
  return std::make_unique<RowEncoder>(std::move(tokenizer), std::move(chat_template), vocabulary,
                                      ends.empty() ? std::nullopt : std::optional(ends.front()));
}

void open_tokenizer(const fs::path& folder, const ModelSettings& settings, ModelSource& source) {
  if (folder != source.folder) adopt_tokenizer(source.files, folder);
  if (settings.random_init && settings.tokenizer_name_or_path.empty() && !source.files.contains("tokenizer.json")) {
    log_warning("{} has no tokenizer, so each byte is a token. tokenizer_name_or_path names another.", source.name);
    adopt_byte_tokenizer(source.files);
    const TemporaryFolder written;
    write_model_files(written.path(), source.files);
    source.encoder = make_encoder(written.path(), settings, source);
  } else {
    source.encoder = make_encoder(folder, settings, source);
  }
}

std::unique_ptr<TensorSource> open_base(const ModelSettings& settings, ModelSource& source) {
  const ModelConfig& config = source.config;
  if (settings.load_in_4bit || config.quantised) source.tuning.quantises = [](const std::string&) { return true; };
  source.double_quantised = settings.double_quantised && !config.quantised;
  if (settings.random_init) {
    source.stored_type = config.declared_type;
    return std::make_unique<RandomWeights>(settings.seed, config.initial_deviation, 1 - config.norm.kind.weight_offset);
  }
  auto weights = std::make_unique<ModelWeights>(source.folder);
  source.stored_type = weights->dtype();
  if (config.quantised) {
    // Quantising their values again gives the same codes and scales.
    source.tuning.quantises = [stored = weights.get()](const std::string& module) {
      return stored->is_quantised(module + ".weight");
    };
    if (settings.double_quantised)
      log_warning("{} is already quantised, and its values are used as they are.", source.name);
  }
  return weights;
}

}  // namespace

void ModelSource::make_room_for(const Dataset& dataset) {
  int32_t largest = 0;
  for (const Row& row : dataset.rows) {
    largest = std::max(largest, std::ranges::max(row.prompt));
    for (const Tokens& answer : row.answers) largest = std::max(largest, std::ranges::max(answer));
  }
  if (largest < config.vocabulary) return;
  log_info("           the rows use added tokens, so the vocabulary grows from {} to {}", config.vocabulary,
           encoder->tokenizer().size());
  resize_vocabulary(*this, encoder->tokenizer().size());
}

ModelSource open_model(const World& world, ModelSettings settings, ModelParts parts) {
  ModelSource source;
  source.tuning.training = settings.training;
  source.loaded_adapter = open_adapter(world, settings);
  source.name = settings.name_or_path;
  // The configuration comes first, so that an unsupported model is refused before its weights are downloaded.
  source.folder = resolve_together(world, source.name, settings.revision, ModelParts::kConfig);
  const auto read_config = [&] {
    source.files = read_model_files(source.folder);
    source.config = parse_model_config(source.files.at(kConfigFile), (source.folder / kConfigFile).string());
  };
  world.together(read_config);
  source.folder =
      resolve_together(world, source.name, settings.revision, settings.random_init ? ModelParts::kTokenizer : parts);
  const fs::path tokenizer_folder =
      settings.tokenizer_name_or_path.empty()
          ? source.folder
          : resolve_together(world, settings.tokenizer_name_or_path, "", ModelParts::kTokenizer);

  world.together([&] {
    read_config();
    source.files.erase(kAdapterConfigFile);
    const ModelConfig base_config = source.config;
    if (settings.lora.enabled || source.loaded_adapter) set_up_lora(settings, source);
    check_tuning(settings, source);
    open_tokenizer(tokenizer_folder, settings, source);
    if (settings.training) mend_generation_config(source.files);
    if (parts != ModelParts::kAll) return;
    source.weights = std::make_unique<StartingWeights>(open_base(settings, source), base_config, source.loaded_adapter,
                                                       settings.seed);
  });
  return source;
}

}  // namespace preftune
