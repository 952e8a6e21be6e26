// Phi-1.5 and Phi-2: attention beside the MLP, behind one LayerNorm.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_phi(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config, {.epsilon = "layer_norm_eps", .partial_rope = true});
  model.norm.kind.layer_norm = true;
  model.head.bias = true;
  model.default_lora_targets = {"q_proj", "v_proj", "fc1", "fc2"};
  for (spec::LayerSpec& layer : model.layers) {
    layer.parallel = true;
    layer.ffn_norms = {};
    spec::AttentionSpec& attention = layer.attention();
    attention.qkv_bias = attention.out_bias = true;
    attention.out = "self_attn.dense";
    if (config.get<bool>("qk_layernorm", false)) attention.qk_norm = spec::QkNorm::kEachHead;
    attention.q_norm = "self_attn.q_layernorm";
    attention.k_norm = "self_attn.k_layernorm";
    spec::MlpSpec& mlp = layer.mlp();
    mlp = {
        .inner = mlp.inner, .activation = mlp.activation, .bias = true, .gate = "", .up = "mlp.fc1", .down = "mlp.fc2"};
  }
  return model;
}

}  // namespace

Family phi() {
  return {.language_model_class = "PhiForCausalLM",
          .classifier_class = "PhiForSequenceClassification",
          .defaults = R"({"layer_norm_eps": 1e-5, "hidden_act": "gelu_new", "partial_rotary_factor": 0.5})",
          .describe = describe_phi,
          .names = {.final_norm = "model.final_layernorm"}};
}

}  // namespace preftune::hf::families
