// GPT-NeoX and Pythia: LayerNorm, biases everywhere, and attention beside the MLP.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_gpt_neox(const ConfigFields& config) {
  spec::ModelSpec model =
      read_llama(config, {.epsilon = "layer_norm_eps", .partial_rope = true, .grouped_queries = false});
  read_attention_bias(config, model);
  model.norm.kind.layer_norm = true;
  model.padding_token.reset();
  model.default_lora_targets = {"query_key_value"};
  for (spec::LayerSpec& layer : model.layers) {
    layer.parallel = config.get<bool>("use_parallel_residual", true);
    layer.attention().fused_qkv = "attention.query_key_value";
    layer.attention().out = "attention.dense";
    spec::MlpSpec& mlp = layer.mlp();
    mlp = {.inner = mlp.inner,
           .activation = mlp.activation,
           .bias = true,
           .gate = "",
           .up = "mlp.dense_h_to_4h",
           .down = "mlp.dense_4h_to_h"};
  }
  return model;
}

}  // namespace

Family gpt_neox() {
  return {.language_model_class = "GPTNeoXForCausalLM",
          .classifier_class = "GPTNeoXForSequenceClassification",
          .defaults = R"({"layer_norm_eps": 1e-5, "hidden_act": "gelu", "attention_bias": true,
                        "partial_rotary_factor": 0.25})",
          .describe = describe_gpt_neox,
          .names = {.embedding = "gpt_neox.embed_in",
                    .blocks = "gpt_neox.layers.",
                    .final_norm = "gpt_neox.final_layer_norm",
                    .head = "embed_out"}};
}

}  // namespace preftune::hf::families
