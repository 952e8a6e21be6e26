// Qwen3.5-MoE as it is published, with a vision tower.
#include "hf/llama_parts.h"
#include "hf/qwen_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3_5_moe(const ConfigFields& config) { return read_text_part(config, "qwen3_5_moe_text"); }

}  // namespace

Family qwen3_5_moe() {
  return with_qwen_vision_tower({.language_model_class = "Qwen3_5MoeForConditionalGeneration",
                                 .classifier_class = "Qwen3_5MoeForSequenceClassification",
                                 .describe = describe_qwen3_5_moe,
                                 .weights = qwen_experts_map(WeightMap::WrittenFused::kAdapters)});
}

}  // namespace preftune::hf::families
