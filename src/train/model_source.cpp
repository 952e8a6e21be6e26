#include "train/model_source.h"

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/temporary_folder.h"
#include "io/model_weights.h"
#include "params/random_weights.h"
#include "train/tokenizer_files.h"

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

std::unique_ptr<RowEncoder> make_encoder(const fs::path& folder, const ModelSettings& settings, ModelSource& source) {
  Tokenizer tokenizer(folder);
  std::optional<ChatTemplate> chat_template;
  if (settings.chat_template.empty()) {
    chat_template = ChatTemplate::from_folder(folder, tokenizer);
  } else {
    chat_template.emplace(read_file(settings.chat_template), settings.chat_template.string(), tokenizer);
    adopt_chat_template(source.files, *chat_template, tokenizer);
  }
  const Tokens ends = end_tokens(source.files, tokenizer);
  return std::make_unique<RowEncoder>(std::move(tokenizer), std::move(chat_template), source.config.vocabulary,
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

}  // namespace

ModelSource open_model(const World& world, const ModelSettings& settings, ModelParts parts) {
  ModelSource source{.name = settings.name_or_path};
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
    open_tokenizer(tokenizer_folder, settings, source);
    if (settings.random_init) {
      source.stored_type = source.config.declared_type;
      source.weights = std::make_unique<RandomWeights>(settings.seed, source.config.initial_deviation);
    } else if (parts == ModelParts::kAll) {
      auto weights = std::make_unique<ModelWeights>(source.folder);
      source.stored_type = weights->dtype();
      source.weights = std::move(weights);
    }
  });
  return source;
}

}  // namespace preftune
