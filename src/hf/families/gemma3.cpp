// Gemma 3 with its vision tower, from 4B on.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_gemma3(const ConfigFields& config) {
  spec::ModelSpec model = read_text_part(config, "gemma3_text");
  model.head.soft_cap = 0;  // transformers does not apply final_logit_softcapping here.
  return model;
}

}  // namespace

Family gemma3() {
  return with_vision_tower({.language_model_class = "Gemma3ForConditionalGeneration",
                            .classifier_class = "Gemma3ForSequenceClassification",
                            .defaults = R"({"tie_word_embeddings": true})",
                            .describe = describe_gemma3});
}

}  // namespace preftune::hf::families
