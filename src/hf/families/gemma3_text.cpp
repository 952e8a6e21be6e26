// Gemma 3's language model: Gemma 2 with a norm of each head in place of the cap on scores. Five layers in six have a
// window, and a RoPE of their own.
#include "hf/llama_parts.h"
#include "hf/rope_config.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_gemma3_text(const ConfigFields& config) {
  spec::ModelSpec model = family_of("gemma2")->describe(config);
  const auto period = static_cast<size_t>(config.get<int>("sliding_window_pattern"));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::AttentionSpec& attention = model.layers[i].attention();
    const bool sliding = is_sliding(config, i, (i + 1) % period != 0);
    attention.window = sliding ? config.get_or_zero<int>("sliding_window") : 0;
    attention.rope =
        read_rope_of_layer(config, attention.head_size, sliding, config.get<double>("rope_local_base_freq"));
    attention.qk_norm = spec::QkNorm::kEachHead;
    attention.soft_cap = 0;  // transformers does not apply attn_logit_softcapping here.
  }
  return model;
}

}  // namespace

Family gemma3_text() {
  return {.language_model_class = "Gemma3ForCausalLM",
          .classifier_class = "Gemma3TextForSequenceClassification",
          .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
                        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
                        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "max_position_embeddings": 131072,
                        "pad_token_id": 0})",
          .describe = describe_gemma3_text};
}

}  // namespace preftune::hf::families
