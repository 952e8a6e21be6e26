// A model family: how its config.json becomes a ModelSpec, and how its files name the weights. Each is one file,
// families/MODEL_TYPE.cpp, which defines `Family MODEL_TYPE()` in preftune::hf::families.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "hf/config_fields.h"
#include "hf/weight_map.h"
#include "spec/model_spec.h"

namespace preftune::hf {

struct Family {
  // For config.json's "architectures": transformers' classes of the model as a language model, and as a reward model.
  // The second ends in ForSequenceClassification, by which a reward model is known, even if transformers lacks it.
  std::string language_model_class;
  std::string classifier_class;
  // A JSON object: the defaults of the family's configuration class, for the keys that `describe` reads.
  const char* defaults = "{}";
  // Sets the sizes, the layers and the head. llama_parts.h does most of it.
  spec::ModelSpec (*describe)(const ConfigFields& config) = nullptr;
  spec::DecoderNames names;
  WeightMap weights;
  // May be null. Starts of the names of more tensors that pass through, where config.json decides which.
  std::vector<std::string> (*ignored_tensors)(const spec::ModelSpec& model) = nullptr;
  // Set where transformers cuts text into words by this regular expression, whatever the tokenizer's files say.
  const char* imposed_word_pattern = nullptr;
};

// Open-Assistant's reward models are GPT-NeoX under a model_type of their own, and have a head with a bias.
inline constexpr std::string_view kOpenAssistantType = "gpt_neox_reward_model";
inline constexpr const char* kOpenAssistantHead = "out_proj";

// By model_type.
const std::map<std::string, Family, std::less<>>& model_families();

// Null if there is none.
const Family* family_of(std::string_view model_type);

// A type that is not supported is taken to be named like Llama, since an adapter can be merged into it all the same.
Family family_or_llama(std::string_view model_type);

}  // namespace preftune::hf
