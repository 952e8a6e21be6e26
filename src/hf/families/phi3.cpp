// Phi-3 and Phi-4: Llama with q, k and v in one stored matrix, and gate and up in another.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_phi3(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config, {.partial_rope = true});
  model.default_lora_targets = {"qkv_proj"};
  for (spec::LayerSpec& layer : model.layers) {
    spec::AttentionSpec& attention = layer.attention();
    attention.q = attention.k = attention.v = "self_attn.qkv_proj";
    attention.window = config.get_or_zero<int>("sliding_window");
    layer.mlp().gate = layer.mlp().up = "mlp.gate_up_proj";
  }
  return model;
}

}  // namespace

Family phi3() {
  return {.language_model_class = "Phi3ForCausalLM",
          .classifier_class = "Phi3ForSequenceClassification",
          .defaults = R"({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096, "pad_token_id": 32000})",
          .describe = describe_phi3};
}

}  // namespace preftune::hf::families
