// Qwen3-MoE: Qwen3 with a mixture of experts in most layers, or in all.
#include "hf/llama_parts.h"
#include "hf/qwen_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3_moe(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  read_attention_bias(config, model);
  for (spec::LayerSpec& layer : model.layers) {
    layer.attention().qk_norm = spec::QkNorm::kEachHead;
    if (config.get<bool>("use_sliding_window", false))
      layer.attention().window = config.get_or_zero<int>("sliding_window");
  }
  read_sparse_layers(config, model, config.get<bool>("norm_topk_prob", false));
  return model;
}

}  // namespace

Family qwen3_moe() {
  return {.language_model_class = "Qwen3MoeForCausalLM",
          .classifier_class = "Qwen3MoeForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 4, "intermediate_size": 6144, "sliding_window": 4096,
                        "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_local_experts": 128,
                        "num_experts_per_tok": 8})",
          .describe = describe_qwen3_moe,
          .weights = qwen_experts_map(WeightMap::WrittenFused::kNothing)};
}

}  // namespace preftune::hf::families
