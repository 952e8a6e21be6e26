// Gemma 2: norms on both sides of each sublayer, capped scores and logits, and a window in every other layer.
#include <cmath>

#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_gemma2(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config, {.activation = "hidden_activation"});
  read_attention_bias(config, model);
  model.norm.kind.weight_offset = 1;
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden));
  model.head.soft_cap = config.get_or_zero<float>("final_logit_softcapping");
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::LayerSpec& layer = model.layers[i];
    layer.mixer_norms.post = "post_attention_layernorm";
    layer.ffn_norms = {"pre_feedforward_layernorm", "post_feedforward_layernorm"};
    spec::AttentionSpec& attention = layer.attention();
    attention.scale = static_cast<float>(1 / std::sqrt(config.get<double>("query_pre_attn_scalar")));
    attention.soft_cap = config.get_or_zero<float>("attn_logit_softcapping");
    if (is_sliding(config, i, i % 2 == 0)) attention.window = config.get_or_zero<int>("sliding_window");
  }
  return model;
}

}  // namespace

Family gemma2() {
  return {.language_model_class = "Gemma2ForCausalLM",
          .classifier_class = "Gemma2ForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
                        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                        "attn_logit_softcapping": 50, "final_logit_softcapping": 30, "pad_token_id": 0})",
          .describe = describe_gemma2};
}

}  // namespace preftune::hf::families
