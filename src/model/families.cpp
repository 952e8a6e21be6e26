#include "model/families.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace preftune::model {
namespace {

// Each family starts from this one, and says how it differs. Projections that share a name are one stored tensor.
Family like_llama(const char* name) {
  return {.defaults = {
              .family = name,
              .norm = {.epsilon = 1e-6F},
              .attention = {.q = "self_attn.q_proj",
                            .k = "self_attn.k_proj",
                            .v = "self_attn.v_proj",
                            .out = "self_attn.o_proj"},
              .rotary = {.theta = 1e4},
              .mlp = {.gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"},
              .names = {.embedding = "model.embed_tokens",
                        .blocks = "model.layers.",
                        .attention_norm = "input_layernorm",
                        .mlp_norm = "post_attention_layernorm",
                        .final_norm = "model.norm",
                        .head = "lm_head"},
              .default_lora_targets = {"q_proj", "v_proj"},
          }};
}

Family llama() {
  Family family = like_llama("llama");
  family.mlp_bias_key = "mlp_bias";
  return family;
}

Family mistral() {
  Family family = like_llama("mistral");
  family.defaults.attention.kv_heads = 8;
  family.attention_bias_key = nullptr;
  family.windows = Windows::kAllUnlessListed;  // With layer_types, transformers loads it as Ministral.
  return family;
}

Family mixtral() {
  Family family = mistral();
  ModelSpec& model = family.defaults;
  model.family = "mixtral";
  model.norm.epsilon = 1e-5F;
  model.rotary.theta = 1e6;
  model.mlp = {.gate = "w1", .up = "w3", .down = "w2"};
  model.experts = {.count = 8, .picks = 2, .router = "block_sparse_moe.gate", .prefix = "block_sparse_moe.experts."};
  family.windows = Windows::kAll;
  family.window = 0;
  return family;
}

Family qwen2() {
  Family family = like_llama("qwen2");
  family.defaults.attention.kv_heads = 32;
  family.defaults.attention.qkv_bias = true;
  family.attention_bias_key = nullptr;
  family.windows = Windows::kUpperLayers;
  return family;
}

Family qwen3() {
  Family family = like_llama("qwen3");
  nn::AttentionSpec& attention = family.defaults.attention;
  attention.kv_heads = 32;
  attention.head_size = 128;
  attention.q_norm = "self_attn.q_norm";
  attention.k_norm = "self_attn.k_norm";
  family.windows = Windows::kUpperLayers;
  return family;
}

Family gemma2() {
  Family family = like_llama("gemma2");
  ModelSpec& model = family.defaults;
  model.norm.kind.weight_offset = 1;
  model.attention.kv_heads = 4;
  model.attention.head_size = 256;
  model.attention.soft_cap = 50;
  model.mlp.activation = op::Activation::kGeluTanh;
  model.scales_embedding = true;
  model.tied_head = true;
  model.head.soft_cap = 30;
  model.names.after_attention = "post_attention_layernorm";
  model.names.mlp_norm = "pre_feedforward_layernorm";
  model.names.after_mlp = "post_feedforward_layernorm";
  family.activation_key = "hidden_activation";
  family.query_scalar = 256;
  family.windows = Windows::kEvenLayers;
  return family;
}

// LayerNorm, biases everywhere, and attention beside the MLP.
Family like_gpt(const char* name) {
  Family family = like_llama(name);
  family.defaults.norm = {.kind = {.layer_norm = true}, .epsilon = 1e-5F};
  family.defaults.parallel_block = true;
  family.defaults.attention.qkv_bias = family.defaults.attention.out_bias = true;
  family.epsilon_key = "layer_norm_eps";
  return family;
}

Family gpt_neox() {
  Family family = like_gpt("gpt_neox");
  ModelSpec& model = family.defaults;
  model.attention.fused_qkv = "attention.query_key_value";
  model.attention.out = "attention.dense";
  model.mlp = {
      .activation = op::Activation::kGelu, .bias = true, .up = "mlp.dense_h_to_4h", .down = "mlp.dense_4h_to_h"};
  model.names.embedding = "gpt_neox.embed_in";
  model.names.blocks = "gpt_neox.layers.";
  model.names.final_norm = "gpt_neox.final_layer_norm";
  model.names.head = "embed_out";
  model.default_lora_targets = {"query_key_value"};
  family.class_name = "GPTNeoX";
  family.parallel_key = "use_parallel_residual";
  family.rotated_share = 0.25;
  family.pads_embedding = false;
  return family;
}

Family phi() {
  Family family = like_gpt("phi");
  ModelSpec& model = family.defaults;
  model.attention.out = "self_attn.dense";
  model.attention.q_norm = "self_attn.q_layernorm";
  model.attention.k_norm = "self_attn.k_layernorm";
  model.mlp = {.activation = op::Activation::kGeluTanh, .bias = true, .up = "mlp.fc1", .down = "mlp.fc2"};
  model.head.bias = true;
  model.names.mlp_norm = "";
  model.names.final_norm = "model.final_layernorm";
  model.default_lora_targets = {"q_proj", "v_proj", "fc1", "fc2"};
  family.attention_bias_key = nullptr;
  family.qk_norm_key = "qk_layernorm";
  family.rotated_share = 0.5;
  return family;
}

Family phi3() {
  Family family = like_llama("phi3");
  ModelSpec& model = family.defaults;
  model.norm.epsilon = 1e-5F;
  model.attention.q = model.attention.k = model.attention.v = "self_attn.qkv_proj";
  model.mlp.gate = model.mlp.up = "mlp.gate_up_proj";
  model.rotary.original_length = 4096;
  model.padding_token = 32000;
  model.default_lora_targets = {"qkv_proj"};
  family.attention_bias_key = nullptr;
  family.rotated_share = 1;
  family.windows = Windows::kAll;
  family.window = 0;
  return family;
}

}  // namespace

std::span<const Family> model_families() {
  static const std::array families{llama(),  mistral(),  mixtral(), qwen2(), qwen3(),
                                   gemma2(), gpt_neox(), phi(),     phi3()};
  return families;
}

const Family* family_of(std::string_view model_type) {
  if (model_type == hf::kOpenAssistantType) model_type = "gpt_neox";
  const auto families = model_families();
  const auto found =
      std::ranges::find_if(families, [&](const Family& one) { return one.defaults.family == model_type; });
  return found == families.end() ? nullptr : &*found;
}

hf::FamilyOutline family_outline(std::string_view model_type) {
  std::string name(model_type);
  if (!name.empty()) name[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(name[0])));
  const Family* family = family_of(model_type);
  if (family == nullptr) return {name};
  const ModelSpec& model = family->defaults;
  return {family->class_name != nullptr ? family->class_name : name, model.names.embedding, model.names.head,
          model.tied_head};
}

}  // namespace preftune::model
