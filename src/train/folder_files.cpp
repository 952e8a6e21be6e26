#include "train/folder_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "io/adapter.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kGenerationFile = "generation_config.json";
constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
constexpr const char* kTemplateFile = "chat_template.jinja";

// An absent file is an empty object.
Json parse(const ModelFiles& files, const char* name) {
  if (!files.contains(name)) return Json::object();
  Json document = Json::parse(files.at(name), nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw InputError("the model's {} is not a valid JSON object. Restore or remove it.", name);
  return document;
}

void store(ModelFiles& files, const char* name, const Json& document) { files[name] = document.dump(2) + "\n"; }

bool describes_the_network(const std::string& name) {
  return name == kConfigFile || name == kGenerationFile || name == kAdapterConfigFile;
}

// The first special token after an answer.
std::optional<int32_t> end_of_turn(const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  const std::string answer = "The last word";
  const std::string text = chat_template.render(
      Json::array({{{"role", "user"}, {"content", "A question"}}, {{"role", "assistant"}, {"content", answer}}}),
      false);
  const size_t found = text.rfind(answer);
  if (found == std::string::npos) return std::nullopt;
  for (const int32_t token : tokenizer.encode(text.substr(found + answer.size()), false)) {
    if (tokenizer.is_special(token)) return token;
  }
  return std::nullopt;
}

}  // namespace

void adopt_tokenizer(ModelFiles& files, const std::filesystem::path& folder) {
  std::erase_if(files, [](const auto& file) { return !describes_the_network(file.first); });
  for (const std::string& name : list_model_files(folder)) {
    if (!describes_the_network(name)) files[name] = read_file(folder / name);
  }
}

void adopt_byte_tokenizer(ModelFiles& files) {
  Json vocabulary = Json::object();
  Json added = Json::array();
  for (const char* token : {"<s>", "</s>"}) {
    added.push_back({{"id", added.size()},
                     {"content", token},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false},
                     {"special", true}});
    vocabulary.emplace(token, vocabulary.size());
  }
  for (int byte = 0; byte < 256; ++byte) vocabulary.emplace(fmt::format("<0x{:02X}>", byte), vocabulary.size());
  const Json decoders = Json::array({Json{{"type", "ByteFallback"}}, Json{{"type", "Fuse"}}});
  store(files, "tokenizer.json",
        {{"version", "1.0"},
         {"added_tokens", added},
         {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}},
         {"model", {{"type", "BPE"}, {"byte_fallback", true}, {"vocab", vocabulary}, {"merges", Json::array()}}}});
  store(files, kTokenizerConfigFile,
        {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"bos_token", "<s>"}, {"eos_token", "</s>"}});
  files.erase(kSpecialTokensFile);
  files[kTemplateFile] =
      "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
      "{% if add_generation_prompt %}<s>assistant: {% endif %}";
}

void adopt_chat_template(ModelFiles& files, const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  std::erase_if(files, [](const auto& file) { return file.first.ends_with(".jinja"); });
  files[kTemplateFile] = chat_template.source();
  Json tokenizer_config = parse(files, kTokenizerConfigFile);
  tokenizer_config.erase("chat_template");

  if (const std::optional<int32_t> token = end_of_turn(chat_template, tokenizer);
      token && token != tokenizer.eos_id()) {
    Tokens ends = end_tokens(files, tokenizer);
    if (std::ranges::count(ends, *token) == 0) ends.push_back(*token);
    Json generation = parse(files, kGenerationFile);
    generation["eos_token_id"] = ends;
    store(files, kGenerationFile, generation);
    // A template that writes `eos_token` somewhere else would change its output if that token changed.
    if (chat_template.source().find("eos_token") == std::string::npos) {
      tokenizer_config["eos_token"] = tokenizer.decode({&*token, 1}, false);
      if (files.contains(kSpecialTokensFile)) {
        Json special = parse(files, kSpecialTokensFile);
        special["eos_token"] = tokenizer_config["eos_token"];
        store(files, kSpecialTokensFile, special);
      }
    }
  }
  store(files, kTokenizerConfigFile, tokenizer_config);
}

void keep_chat_template(ModelFiles& files, const ChatTemplate& chat_template) {
  if (!parse(files, kTokenizerConfigFile).contains("chat_template"))
    files.try_emplace(kTemplateFile, chat_template.source());
}

void set_config_number(ModelFiles& files, const char* key, int64_t value) {
  Json config = parse(files, kConfigFile);
  config[key] = value;
  store(files, kConfigFile, config);
}

void untie_config(ModelFiles& files) {
  Json config = parse(files, kConfigFile);
  config["tie_word_embeddings"] = false;
  store(files, kConfigFile, config);
}

void mend_generation_config(ModelFiles& files) {
  Json settings = parse(files, kGenerationFile);
  const auto value = [&](const char* key) { return settings.value(key, Json()); };
  std::string removed;
  const auto remove = [&](bool inert, const Json& neutral_values) {
    for (const auto& neutral : neutral_values.items()) {
      const Json now = value(neutral.key().c_str());
      if (!inert || now.is_null() || now == neutral.value()) continue;
      removed += fmt::format("{}{} {}", removed.empty() ? "" : ", ", neutral.key(), now.dump());
      settings.erase(neutral.key());
    }
  };
  const bool greedy = value("do_sample") != true;
  const bool one_beam = value("num_beams").is_null() || value("num_beams") == 1;
  remove(greedy, {{"temperature", 1},
                  {"top_p", 1},
                  {"top_k", 50},
                  {"min_p", nullptr},
                  {"top_h", nullptr},
                  {"typical_p", 1},
                  {"epsilon_cutoff", 0},
                  {"eta_cutoff", 0}});
  remove(one_beam, {{"early_stopping", false}, {"length_penalty", 1}});
  remove(greedy && one_beam, {{"num_return_sequences", 1}});
  remove(value("pad_token_id") < 0, {{"pad_token_id", nullptr}});
  remove(value("use_cache") == false, {{"cache_implementation", nullptr}, {"cache_config", nullptr}});
  remove(value("return_dict_in_generate") != true, {{"output_attentions", false},
                                                    {"output_hidden_states", false},
                                                    {"output_scores", false},
                                                    {"output_logits", false}});
  if (removed.empty()) return;
  log_warning(
      "{} has settings that have no effect and that transformers refuses to save. The tuned model's will lack them: "
      "{}.",
      kGenerationFile, removed);
  store(files, kGenerationFile, settings);
}

Tokens end_tokens(const ModelFiles& files, const Tokenizer& tokenizer) {
  Tokens tokens;
  const auto add = [&](int32_t token) {
    if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  };
  if (tokenizer.eos_id()) add(*tokenizer.eos_id());
  for (const char* name : {kGenerationFile, kConfigFile}) {
    // Iteration takes a list's items, a number itself, and nothing of a null.
    for (const Json& token : parse(files, name).value("eos_token_id", Json())) {
      if (token.is_number_integer()) add(token.get<int32_t>());
    }
  }
  return tokens;
}

}  // namespace preftune
