// What families share: reading the keys of config.json that mean the same in most of them.
#pragma once

#include <cstddef>

#include "hf/family.h"

namespace preftune::hf {

// The keys that some families spell in another way.
struct LlamaKeys {
  const char* epsilon = "rms_norm_eps";
  const char* activation = "hidden_act";
  bool partial_rope = false;    // Whether partial_rotary_factor, or rotary_pct, is read.
  bool grouped_queries = true;  // Whether num_key_value_heads and head_dim are.
};

// A decoder of equal layers like Llama's: RMSNorm before attention and before a gated MLP, RoPE, and no bias or window.
// It requires vocab_size, hidden_size, intermediate_size, num_hidden_layers and num_attention_heads. Unless the file or
// the family's defaults say otherwise, it takes these for the rest:
//   num_key_value_heads  num_attention_heads          head_dim             hidden_size / num_attention_heads
//   rms_norm_eps         1e-6                         hidden_act           silu
//   rope_theta           10000, and no scaling        tie_word_embeddings  false
//   initializer_range    0.02                         pad_token_id, max_position_embeddings   none
spec::ModelSpec read_llama(const ConfigFields& config, const LlamaKeys& keys = {});

// attention_bias, for all four projections, and mlp_bias.
void read_attention_bias(const ConfigFields& config, spec::ModelSpec& model);
void read_mlp_bias(const ConfigFields& config, spec::ModelSpec& model);

// Whether layer_types calls this layer sliding_attention. Without that list, `otherwise`.
bool is_sliding(const ConfigFields& config, size_t layer, bool otherwise);

// Qwen's windows: with use_sliding_window, in the layers from max_window_layers on.
void read_upper_windows(const ConfigFields& config, spec::ModelSpec& model);

// Reads num_local_experts (or num_experts) and the key `top_k`, and the keys of the balancing loss.
spec::RouterSpec read_router(const ConfigFields& config, spec::ModelSpec& model,
                             const char* top_k = "num_experts_per_tok");

// A model that is published with a vision tower, and whose text part is the family that text_config names. That family
// is `text_type` by default.
spec::ModelSpec read_text_part(const ConfigFields& config, const char* text_type);
// The names in such a model, if it is laid out like LLaVA.
Family with_vision_tower(Family family);

}  // namespace preftune::hf
