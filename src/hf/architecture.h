// What config.json must say for transformers to load a folder as a reward model, or as a language model.
#pragma once

#include <string>
#include <string_view>

#include "hf/model_files.h"

namespace preftune::hf {

// A reward model's head. Open-Assistant's models have a model_type of their own, and a head with a bias.
inline constexpr const char* kScoreHead = "score";
inline constexpr std::string_view kOpenAssistantType = "gpt_neox_reward_model";
inline constexpr const char* kOpenAssistantHead = "out_proj";

// What writing a folder needs from the table of families.
struct FamilyOutline {
  std::string class_name;  // Before "ForCausalLM".
  std::string embedding = "model.embed_tokens";
  std::string head = "lm_head";
  bool tied_head = false;  // Where config.json does not say.
};

// A sequence classifier with one label. Open-Assistant's models stay as they are.
void describe_as_reward_model(ModelFiles& files, const FamilyOutline& family);

void describe_as_language_model(ModelFiles& files, const FamilyOutline& family);

}  // namespace preftune::hf
