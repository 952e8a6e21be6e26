#include "hf/model_json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace preftune::hf {

using Json = nlohmann::ordered_json;

Json json_of(const ModelFiles& files, const char* name) {
  if (!files.contains(name)) return Json::object();
  Json document = Json::parse(files.at(name), nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw InputError("the model's {} is not a valid JSON object. Restore or remove it.", name);
  return document;
}

void store_json(ModelFiles& files, const char* name, const Json& document) { files[name] = document.dump(2) + "\n"; }

std::string model_type_in(const Json& config) {
  const auto type = config.find("model_type");
  return type != config.end() && type->is_string() ? type->get<std::string>() : "";
}

Json& text_config_in(Json& config) {
  const auto text = config.find("text_config");
  return text != config.end() && text->is_object() ? *text : config;
}

}  // namespace preftune::hf
