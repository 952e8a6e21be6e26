// Gemma 4's language model. Its full layers have larger heads than those with a window. The small models have per-layer
// embeddings, and their last layers reuse earlier keys and values. One has experts beside each MLP.
#include <cmath>

#include "hf/gemma4_parts.h"
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

void add_experts(const ConfigFields& config, spec::ModelSpec& model) {
  spec::RouterSpec router = read_router(config, model, "top_k_experts");
  router.name = "router.proj";
  router.expert_scales = "router.per_expert_scale";
  for (spec::LayerSpec& layer : model.layers) {
    const spec::MlpSpec expert{.inner = config.get<int64_t>("moe_intermediate_size"),
                               .activation = layer.mlp().activation,
                               .gate = "gate_up_proj",
                               .up = "gate_up_proj",
                               .down = "down_proj"};
    layer.ffn = spec::MlpAndMoeSpec{.mlp = layer.mlp(),
                                    .moe = {router, expert, "experts."},
                                    .mlp_norms = {layer.ffn_norms.pre, "post_feedforward_layernorm_1"},
                                    .moe_norms = {"pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"}};
    layer.ffn_norms.pre = "";
  }
  model.all_linear_has_experts = false;
}

spec::ModelSpec describe_gemma4_text(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config, {.activation = "hidden_activation"});
  read_attention_bias(config, model);
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden));
  model.head.soft_cap = config.get_or_zero<float>("final_logit_softcapping");
  for (spec::LayerSpec& layer : model.layers) {
    layer.mixer_norms.post = "post_attention_layernorm";
    layer.ffn_norms = {"pre_feedforward_layernorm", "post_feedforward_layernorm"};
    layer.has_scalar = true;
    layer.attention().scale = 1;
    layer.attention().qk_norm = spec::QkNorm::kEachHead;
    layer.attention().v_norm = true;
  }
  read_attention_by_layer(config, model);
  read_kv_sharing(config, model);
  read_per_layer_embedding(config, model);
  if (config.get<bool>("enable_moe_block", false)) add_experts(config, model);
  return model;
}

}  // namespace

Family gemma4_text() {
  return {.language_model_class = "Gemma4ForCausalLM",
          .classifier_class = "Gemma4TextForSequenceClassification",
          .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
                        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
                        "head_dim": 256, "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh",
                        "tie_word_embeddings": true, "sliding_window": 512, "max_position_embeddings": 131072,
                        "pad_token_id": 0, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
                        "router_aux_loss_coef": 0, "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
                        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                                           "rope_theta": 1e6}}})",
          .describe = describe_gemma4_text,
          .weights = {.fused_experts = {{"gate_up_proj", {"gate_up_proj"}}, {"down_proj", {"down_proj"}}},
                      .written_fused = WeightMap::WrittenFused::kModelsAndAdapters},
          .ignored_tensors = unused_kv_modules};
}

}  // namespace preftune::hf::families
