// Qwen3.5 as it is published, with a vision tower.
#include "hf/llama_parts.h"
#include "hf/qwen_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3_5(const ConfigFields& config) { return read_text_part(config, "qwen3_5_text"); }

}  // namespace

Family qwen3_5() {
  return with_qwen_vision_tower({.language_model_class = "Qwen3_5ForConditionalGeneration",
                                 .classifier_class = "Qwen3_5ForSequenceClassification",
                                 .describe = describe_qwen3_5});
}

}  // namespace preftune::hf::families
