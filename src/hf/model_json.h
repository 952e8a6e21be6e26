// The JSON files among a model's small files, as documents.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "hf/model_files.h"

namespace preftune::hf {

// An absent file is an empty object. Throws InputError.
nlohmann::ordered_json json_of(const ModelFiles& files, const char* name);

void store_json(ModelFiles& files, const char* name, const nlohmann::ordered_json& document);

// Sets one key of config.json. Defined for int64_t and bool.
template <class T>
void set_config_key(ModelFiles& files, const char* key, T value);

}  // namespace preftune::hf
