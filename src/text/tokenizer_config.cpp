#include "text/tokenizer_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/number_text.h"
#include "base/paths.h"
#include "text/json_input.h"

namespace preftune::text {
namespace {

using Json = nlohmann::json;

// An empty object if there is no such file.
Json read_object(const std::filesystem::path& path) {
  if (is_missing(path)) return Json::object();
  const std::string text = read_file_of_at_most(path, kMaxTokenizerFileBytes);
  Json object;
  try {
    object = parse_model_json(text);
  } catch (const InputError& error) {
    throw InputError("{}: {}. Fetch or copy the file again.", path.string(), error.what());
  }
  if (!object.is_object()) throw InputError("{}: expected a JSON object, not {}", path.string(), object.type_name());
  return object;
}

const std::string* find_text(const Json& object, const char* key) {
  return object.contains(key) ? object[key].get_ptr<const std::string*>() : nullptr;
}

// Templates are listed, each with its name, or are mapped from their names.
const std::string* find_named(const Json& templates, const char* name) {
  const std::string* text = find_text(templates, name);
  for (const Json& named : templates) {
    const std::string* label = find_text(named, "name");
    if (label != nullptr && *label == name) text = find_text(named, "template");
  }
  return text;
}

// A token is written as a string, as an object with a "content", or as null for none.
void assign_roles(const Json& object, std::map<std::string, std::string>& tokens) {
  if (!object.is_object()) return;
  for (const auto& [role, token] : object.get_ref<const Json::object_t&>()) {
    if (!role.ends_with("_token")) continue;
    const std::string* content = token.is_string() ? token.get_ptr<const std::string*>() : find_text(token, "content");
    if (content != nullptr) tokens[role] = *content;
    if (token.is_null()) tokens.erase(role);
  }
}

}  // namespace

std::map<std::string, std::string> read_special_tokens(const std::filesystem::path& folder) {
  Json config = read_object(folder / "tokenizer_config.json");
  const Json map = read_object(folder / "special_tokens_map.json");
  // In transformers the older special_tokens_map.json prevails, unless the config lists the added tokens itself.
  const bool config_prevails = config.contains("added_tokens_decoder");
  std::map<std::string, std::string> tokens;
  if (config_prevails) assign_roles(map, tokens);
  assign_roles(config, tokens);
  assign_roles(config["extra_special_tokens"], tokens);
  if (!config_prevails) assign_roles(map, tokens);
  return tokens;
}

std::optional<TemplateSource> read_chat_template(const std::filesystem::path& folder) {
  if (const auto path = folder / "chat_template.jinja"; !is_missing(path)) {
    return TemplateSource{read_file_of_at_most(path, kMaxTokenizerFileBytes), path.string()};
  }
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    Json object = read_object(folder / name);
    const Json& entry = object["chat_template"];
    if (entry.is_null()) continue;
    const std::string* text = entry.is_string() ? entry.get_ptr<const std::string*>() : find_named(entry, "default");
    const std::string origin = (folder / name).string() + ", chat_template";
    if (text == nullptr) throw InputError("{}: expected a template, or a list with one named \"default\"", origin);
    return TemplateSource{*text, origin};
  }
  return std::nullopt;
}

std::optional<TemplateSource> read_tool_use_template(const std::filesystem::path& folder) {
  if (const auto path = folder / "additional_chat_templates/tool_use.jinja"; !is_missing(path)) {
    return TemplateSource{read_file_of_at_most(path, kMaxTokenizerFileBytes), path.string()};
  }
  if (!is_missing(folder / "chat_template.jinja")) return std::nullopt;
  const std::filesystem::path path = folder / "tokenizer_config.json";
  Json config = read_object(path);
  const std::string* text = find_named(config["chat_template"], "tool_use");
  if (text == nullptr) return std::nullopt;
  return TemplateSource{*text, path.string() + ", chat_template tool_use"};
}

Json read_declared_tokens(const std::filesystem::path& folder) {
  Json config = read_object(folder / "tokenizer_config.json");
  // Transformers reads the older file only beside an older config.
  Json older =
      config.contains("added_tokens_decoder") ? Json::object() : read_object(folder / "special_tokens_map.json");
  std::map<int64_t, Json> by_id;
  if (const Json& declared = config["added_tokens_decoder"]; declared.is_object()) {
    for (const auto& [id, token] : declared.get_ref<const Json::object_t&>()) {
      const std::optional<int64_t> number = exact_number<int64_t>(id);
      if (number && find_text(token, "content") != nullptr) by_id[*number] = token;
    }
  }
  Json tokens = Json::array();
  for (auto& [id, token] : by_id) tokens.push_back(std::move(token));
  // A token that has a role is whole, though nothing else declares it.
  const auto declare = [&](const std::string& text) { tokens.push_back({{"content", text}, {"special", true}}); };
  const std::map<std::string, std::string> roles = read_special_tokens(folder);
  for (const char* role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
    if (const auto found = roles.find(role + std::string("_token")); found != roles.end()) declare(found->second);
  }
  for (const char* name : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : config[name].empty() ? older[name] : config[name]) {
      if (token.is_string()) declare(token.get<std::string>());
      if (token.is_object() && find_text(token, "content") != nullptr) declare(token["content"].get<std::string>());
    }
  }
  return tokens;
}

}  // namespace preftune::text
