#include "hf/special_tokens.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "hf/model_json.h"
#include "text/unicode.h"

namespace preftune::hf {
namespace {

using Json = nlohmann::ordered_json;
using Ids = std::vector<int32_t>;

constexpr const char* kNewPadding = "<|pad|>";

// With sorted keys: an object that keeps their order takes quadratic time to read a vocabulary into.
nlohmann::json pipeline_of(const ModelFiles& files) {
  if (!files.contains(kTokenizerFile)) return nlohmann::json::object();
  return nlohmann::json::parse(files.at(kTokenizerFile));
}

// What the template writes after the last answer.
std::string closing_text(const text::ChatTemplate& chat_template) {
  const std::string answer = "The last word";
  const std::string text = chat_template.render(
      Json::array({{{"role", "user"}, {"content", "A question"}}, {{"role", "assistant"}, {"content", answer}}}),
      false);
  const size_t found = text.rfind(answer);
  return found == std::string::npos ? "" : text.substr(found + answer.size());
}

Ids closing_tokens(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer) {
  return tokenizer.encode(closing_text(chat_template), false);
}

Ids last_tokens(const ModelFiles& files, const text::Tokenizer& tokenizer, const text::ChatTemplate* chat_template) {
  Ids tokens = end_tokens(files, tokenizer);
  const auto add = [&](const Ids& more) { tokens.insert(tokens.end(), more.begin(), more.end()); };
  if (const Ids plain = tokenizer.encode("word", true); !plain.empty()) add({plain.back()});
  try {
    if (chat_template != nullptr) add(closing_tokens(*chat_template, tokenizer));
  } catch (const InputError&) {
    // A template may insist on turns that the probe lacks. Rows that it refuses are reported where they are read.
    return tokens;
  }
  return tokens;
}

std::optional<int32_t> id_of_role(const text::Tokenizer& tokenizer, const char* role) {
  const auto found = tokenizer.special_tokens().find(role);
  return found == tokenizer.special_tokens().end() ? std::nullopt : tokenizer.id_of(found->second);
}

struct Candidate {
  int32_t id;
  std::string text;

  bool is_named(const char* word) const { return text::to_lower(text).find(word) != std::string::npos; }
};

// Best first. Only a token that is special already can take the role without changing how a text is split.
std::vector<Candidate> padding_candidates(const ModelFiles& files, const text::Tokenizer& tokenizer) {
  std::vector<Candidate> candidates;
  const auto add_role = [&](const char* role) {
    if (const auto id = id_of_role(tokenizer, role)) candidates.push_back({*id, tokenizer.special_tokens().at(role)});
  };
  const nlohmann::json added = pipeline_of(files).value("added_tokens", nlohmann::json::array());
  const auto add_named = [&](const char* word) {
    for (const nlohmann::json& token : added) {
      const Candidate candidate{token.at("id").get<int32_t>(), token.at("content").get<std::string>()};
      if (tokenizer.is_special(candidate.id) && candidate.is_named(word)) candidates.push_back(candidate);
    }
  };
  add_role("pad_token");
  for (const char* word : {"pad", "reserved", "unused"}) add_named(word);
  add_role("unk_token");
  add_role("bos_token");
  add_named("");
  // Another template, or a user's own code, may close a text with such a token.
  std::erase_if(candidates, [](const Candidate& token) {
    return std::ranges::any_of(std::array{"end", "eos", "eot", "eom", "</"},
                               [&](const char* word) { return token.is_named(word); });
  });
  return candidates;
}

void set_role(ModelFiles& files, const char* role, const Json& token) {
  for (const char* name : {kTokenizerConfigFile, kSpecialTokensFile}) {
    if (std::string_view(name) == kSpecialTokensFile && !files.contains(name)) continue;
    Json roles = json_of(files, name);
    roles[role] = token;
    store_json(files, name, roles);
  }
}

void name_padding(ModelFiles& files, const text::Tokenizer& tokenizer, const std::optional<Candidate>& padding) {
  Json config = json_of(files, kConfigFile);
  text_config_in(config)["pad_token_id"] = padding ? Json(padding->id) : Json();
  store_json(files, kConfigFile, config);
  if (padding && padding->id == id_of_role(tokenizer, "pad_token")) return;
  set_role(files, "pad_token", padding ? Json(padding->text) : Json());
  // The tokenizers library may have been saved with the old token as its padding.
  nlohmann::json pipeline = pipeline_of(files);
  if (pipeline["padding"].is_null()) return;
  pipeline["padding"] = nullptr;
  files[kTokenizerFile] = pipeline.dump();
}

}  // namespace

Ids end_tokens(const ModelFiles& files, const text::Tokenizer& tokenizer) {
  Ids tokens;
  const auto add = [&](int32_t token) {
    if (std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  };
  if (tokenizer.eos_id()) add(*tokenizer.eos_id());
  for (const char* name : {kGenerationFile, kConfigFile}) {
    Json settings = json_of(files, name);
    const Json listed = settings.value("eos_token_id", text_config_in(settings).value("eos_token_id", Json()));
    // Iteration takes a list's items, a number itself, and nothing of a null.
    for (const Json& token : listed) {
      if (token.is_number_integer()) add(token.get<int32_t>());
    }
  }
  return tokens;
}

std::optional<int32_t> end_of_turn(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer) {
  for (const int32_t token : closing_tokens(chat_template, tokenizer)) {
    if (tokenizer.is_special(token)) return token;
  }
  return std::nullopt;
}

std::string missing_end_of_turn(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer) try {
  const std::string marker(trimmed(closing_text(chat_template)));
  const bool looks_like_token = marker.starts_with('<') && marker.ends_with('>') && marker.rfind('<') == 0;
  return looks_like_token && !tokenizer.id_of(marker) ? marker : "";
} catch (const InputError&) {
  return "";  // As in last_tokens().
}

void assign_role(ModelFiles& files, const char* role, const std::string& token) { set_role(files, role, token); }

int32_t add_special_tokens(ModelFiles& files, const text::Tokenizer& tokenizer,
                           const std::vector<std::string>& tokens) {
  Json config = json_of(files, kTokenizerConfigFile);
  nlohmann::json pipeline = pipeline_of(files);
  int32_t size = tokenizer.size();
  for (const std::string& token : tokens) {
    const std::optional<int32_t> known = tokenizer.id_of(token);
    const int32_t id = known ? *known : size++;
    Json entry{{"content", token}, {"single_word", false}, {"lstrip", false},
               {"rstrip", false},  {"normalized", false},  {"special", true}};
    if (config.contains("added_tokens_decoder")) config["added_tokens_decoder"][std::to_string(id)] = entry;
    entry["id"] = id;
    pipeline["added_tokens"].push_back(nlohmann::json(entry));
  }
  if (config.contains("added_tokens_decoder")) store_json(files, kTokenizerConfigFile, config);
  files[kTokenizerFile] = pipeline.dump();
  return size;
}

void pin_tokenizer_pipeline(ModelFiles& files, const text::Tokenizer& tokenizer) {
  const Json given = json_of(files, kTokenizerConfigFile);
  Json config = given;
  if (config.value("tokenizer_class", Json()) != "TokenizersBackend") {
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
    // That class would otherwise add token_type_ids, which decoders do not take.
    config["model_input_names"] = {"input_ids", "attention_mask"};
    // Another class may have known the end token without being told.
    const Ids ends = end_tokens(files, tokenizer);
    if (!tokenizer.eos_id() && !ends.empty() && tokenizer.is_special(ends.front())) {
      config.emplace("eos_token", tokenizer.decode({ends.data(), 1}, false));
    }
  }
  // transformers would rebuild the pipeline from these.
  for (const char* key : {"add_bos_token", "add_eos_token", "add_prefix_space", "split_special_tokens", "auto_map"}) {
    config.erase(key);
  }
  if (config != given) store_json(files, kTokenizerConfigFile, config);
}

std::optional<int32_t> settle_padding(ModelFiles& files, const text::Tokenizer& tokenizer,
                                      const text::ChatTemplate* chat_template, int64_t limit) {
  const Ids last = last_tokens(files, tokenizer, chat_template);
  std::optional<Candidate> padding;
  for (const Candidate& candidate : padding_candidates(files, tokenizer)) {
    if (!padding && candidate.id < limit && std::ranges::count(last, candidate.id) == 0) padding = candidate;
  }
  if (!padding && tokenizer.size() < limit && !tokenizer.id_of(kNewPadding)) {
    padding = Candidate{add_special_tokens(files, tokenizer, {kNewPadding}) - 1, kNewPadding};
  }
  name_padding(files, tokenizer, padding);
  if (!padding) {
    log_warning(
        "the model has no token to pad with that cannot also end a text, and no spare embedding, so transformers will "
        "score one text at a time with it. To add such a token, put the embedding in lora_modules_to_save.");
    return std::nullopt;
  }
  if (padding->id != id_of_role(tokenizer, "pad_token")) {
    log_info("padding    the written model pads with {} (id {}), which never ends a text", padding->text, padding->id);
  }
  return padding->id;
}

}  // namespace preftune::hf
