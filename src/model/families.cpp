#include "model/families.h"

#include <array>

namespace preftune {
namespace {

ModelConfig llama() {
  return {
      .family = "llama",
      .norm_epsilon = 1e-6F,
      .attention = {.q = "self_attn.q_proj",
                    .k = "self_attn.k_proj",
                    .v = "self_attn.v_proj",
                    .out = "self_attn.o_proj"},
      .rotary = {.theta = 1e4},
      .mlp = {.activation = op::Activation::kSilu,
              .gate = "mlp.gate_proj",
              .up = "mlp.up_proj",
              .down = "mlp.down_proj"},
      .names = {.embedding = "model.embed_tokens",
                .blocks = "model.layers.",
                .attention_norm = "input_layernorm",
                .mlp_norm = "post_attention_layernorm",
                .final_norm = "model.norm",
                .head = "lm_head"},
      .initial_deviation = 0.02F,
  };
}

}  // namespace

std::span<const ModelConfig> model_families() {
  static const std::array families{llama()};
  return families;
}

}  // namespace preftune
