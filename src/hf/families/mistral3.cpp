// Mistral Small 3.1 and Ministral 3, with their vision tower.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_mistral3(const ConfigFields& config) { return read_text_part(config, "mistral"); }

}  // namespace

// transformers' default is a tied head, which it unties on finding another. Mistral Small 3.1 relies on that, so the
// text model's default applies here.
Family mistral3() {
  return with_vision_tower({.language_model_class = "Mistral3ForConditionalGeneration",
                            .classifier_class = "Mistral3ForSequenceClassification",
                            .describe = describe_mistral3});
}

}  // namespace preftune::hf::families
