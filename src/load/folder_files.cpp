#include "load/folder_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "data/chat_format.h"
#include "hf/model_json.h"
#include "text/byte_alphabet.h"

namespace preftune::load {

using Json = nlohmann::ordered_json;

namespace {

// Where there is no such file, transformers takes the tokens from config.json. Once there is one, it no longer does.
Json generation_settings(const hf::ModelFiles& files) {
  Json settings = hf::json_of(files, hf::kGenerationFile);
  if (files.contains(hf::kGenerationFile)) return settings;
  Json config = hf::json_of(files, hf::kConfigFile);
  const Json& text = hf::text_config_in(config);
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    if (text.contains(key)) settings[key] = text[key];
    if (config.contains(key)) settings[key] = config[key];
  }
  return settings;
}

}  // namespace

void adopt_byte_tokenizer(hf::ModelFiles& files) {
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
  for (int byte = 0; byte < 256; ++byte) vocabulary.emplace(text::to_byte_token(byte), vocabulary.size());
  const Json decoders = Json::array({Json{{"type", "ByteFallback"}}, Json{{"type", "Fuse"}}});
  hf::store_json(
      files, hf::kTokenizerFile,
      {{"version", "1.0"},
       {"added_tokens", added},
       {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}},
       {"model", {{"type", "BPE"}, {"byte_fallback", true}, {"vocab", vocabulary}, {"merges", Json::array()}}}});
  hf::store_json(files, hf::kTokenizerConfigFile,
                 {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"bos_token", "<s>"}, {"eos_token", "</s>"}});
  files.erase(hf::kSpecialTokensFile);
  files[hf::kTemplateFile] =
      "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
      "{% if add_generation_prompt %}<s>assistant: {% endif %}";
}

void adopt_chat_template(hf::ModelFiles& files, const text::ChatTemplate& chat_template,
                         const text::Tokenizer& tokenizer) {
  std::erase_if(files,
                [](const auto& file) { return file.first.ends_with(".jinja") || file.first == hf::kJsonTemplateFile; });
  files[hf::kTemplateFile] = chat_template.source();
  Json tokenizer_config = hf::json_of(files, hf::kTokenizerConfigFile);
  tokenizer_config.erase("chat_template");
  hf::store_json(files, hf::kTokenizerConfigFile, tokenizer_config);

  // A template that writes `eos_token` somewhere else would change its output if that token changed.
  const std::optional<int32_t> token = hf::end_of_turn(chat_template, tokenizer);
  if (token && token != tokenizer.eos_id() && chat_template.source().find("eos_token") == std::string::npos) {
    hf::assign_role(files, "eos_token", tokenizer.decode({&*token, 1}, false));
  }
}

void end_with_turn(hf::ModelFiles& files, const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer) {
  std::vector<int32_t> ends = hf::end_tokens(files, tokenizer);
  const data::ChatFormat format(chat_template, tokenizer,
                                ends.empty() ? "" : tokenizer.decode({ends.data(), 1}, false));
  const std::optional<int32_t> token = tokenizer.id_of(format.closing_for({}));
  if (!token) return;
  Json generation = generation_settings(files);
  const Json listed = generation.value("eos_token_id", Json());
  if (std::count(listed.begin(), listed.end(), Json(*token)) > 0) return;
  if (std::ranges::count(ends, *token) == 0) ends.push_back(*token);
  generation["eos_token_id"] = ends;
  hf::store_json(files, hf::kGenerationFile, generation);
}

void name_in_generation(hf::ModelFiles& files, const std::string& role, const text::Tokenizer& tokenizer) {
  if (role != "bos_token" && role != "eos_token" && role != "pad_token") return;
  Json generation = generation_settings(files);
  generation[role + "_id"] = role == "eos_token" ? Json(hf::end_tokens(files, tokenizer))
                                                 : Json(tokenizer.id_of(tokenizer.special_tokens().at(role)).value());
  hf::store_json(files, hf::kGenerationFile, generation);
}

void keep_chat_template(hf::ModelFiles& files, const text::ChatTemplate& chat_template) {
  if (!hf::json_of(files, hf::kTokenizerConfigFile).contains("chat_template"))
    files.try_emplace(hf::kTemplateFile, chat_template.source());
}

void mend_generation_config(hf::ModelFiles& files) {
  Json settings = hf::json_of(files, hf::kGenerationFile);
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
      hf::kGenerationFile, removed);
  hf::store_json(files, hf::kGenerationFile, settings);
}

}  // namespace preftune::load
