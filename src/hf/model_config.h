// A model's config.json: reading it as a ModelSpec, and making it say what a tuned model is.
#pragma once

#include <string>

#include "hf/family.h"
#include "hf/model_files.h"

namespace preftune::hf {

// Throws InputError. `origin` names the file in messages.
spec::ModelSpec parse_model_config(const std::string& text, const std::string& origin);

// These two also take a family that is not supported, as family_or_llama() does.
Family family_in(const ModelFiles& files);
bool ties_head(const ModelFiles& files);
// That family's. It changes nothing if there is no config.json.
WeightMap weight_map_in(const ModelFiles& files);

// Whether this text of a config.json is that of a model that bitsandbytes has quantised.
bool is_stored_in_nf4(const std::string& config);
void describe_as_not_quantised(ModelFiles& files);

// What config.json must say for transformers to load the folder as a sequence classifier with one label, or as a
// language model. Open-Assistant's reward models stay as they are.
void describe_as_reward_model(ModelFiles& files);
void describe_as_language_model(ModelFiles& files);

void set_vocabulary_size(ModelFiles& files, int64_t size);
void untie_head(ModelFiles& files);

}  // namespace preftune::hf
