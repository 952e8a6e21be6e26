// Qwen3.5-MoE without its vision tower: Qwen3.5 with experts, and a shared one, in every layer.
#include "hf/qwen_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3_5_moe_text(const ConfigFields& config) {
  spec::ModelSpec model = read_qwen_hybrid(config);
  read_all_sparse(config, model);
  read_shared_experts(config, model);
  model.all_linear_has_experts = false;
  return model;
}

}  // namespace

Family qwen3_5_moe_text() {
  return as_qwen_text_model({.language_model_class = "Qwen3_5MoeForCausalLM",
                             .classifier_class = "Qwen3_5MoeForSequenceClassification",
                             .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
                        "intermediate_size": 1, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                        "num_local_experts": 256, "num_experts_per_tok": 8})",
                             .describe = describe_qwen3_5_moe_text,
                             .weights = qwen_experts_map(WeightMap::WrittenFused::kAdapters),
                             .imposed_word_pattern = kQwenWordPattern});
}

}  // namespace preftune::hf::families
