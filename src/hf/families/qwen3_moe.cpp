// Qwen3-MoE: Qwen3 with a mixture of experts in most layers, or in all.
#include <algorithm>

#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3_moe(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  read_attention_bias(config, model);
  spec::RouterSpec router = read_router(config, model);
  router.normalises = config.get<bool>("norm_topk_prob", false);
  const std::vector<int64_t> dense_layers = config.whole_numbers("mlp_only_layers");
  for (int64_t i = 0; spec::LayerSpec& layer : model.layers) {
    layer.attention().qk_norm = spec::QkNorm::kEachHead;
    if (config.get<bool>("use_sliding_window", false))
      layer.attention().window = config.get_or_zero<int>("sliding_window");
    const bool is_dense =
        std::ranges::count(dense_layers, i) > 0 || (i + 1) % config.get<int>("decoder_sparse_step") != 0;
    ++i;
    if (is_dense) continue;
    const spec::MlpSpec expert{.inner = config.get<int64_t>("moe_intermediate_size"),
                               .activation = layer.mlp().activation,
                               .gate = "gate_proj",
                               .up = "up_proj",
                               .down = "down_proj"};
    layer.ffn = spec::MoeSpec{router, expert};
  }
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
          .weights = {.fused_experts = {{"gate_up_proj", {"gate_proj", "up_proj"}}, {"down_proj", {"down_proj"}}}}};
}

}  // namespace preftune::hf::families
