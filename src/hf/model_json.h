// The JSON files among a model's small files, as documents.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "hf/model_files.h"

namespace preftune::hf {

// An absent file is an empty object. Throws InputError.
nlohmann::ordered_json json_of(const ModelFiles& files, const char* name);

void store_json(ModelFiles& files, const char* name, const nlohmann::ordered_json& document);

// Empty if it is absent, or no text.
std::string model_type_in(const nlohmann::ordered_json& config);

// The part of config.json that describes the language model: text_config, or all of it if there is none.
nlohmann::ordered_json& text_config_in(nlohmann::ordered_json& config);

}  // namespace preftune::hf
