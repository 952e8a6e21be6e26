// Everything that makes the one decoder a particular model, as plain data: a list of layers, and what surrounds them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "spec/layer_spec.h"
#include "tensor/tensor_source.h"

namespace preftune::spec {

// Module names, without ".weight". A layer's modules follow `blocks`, its number and a dot.
struct DecoderNames {
  std::string embedding = "model.embed_tokens";
  std::string blocks = "model.layers.";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";
  std::string per_layer_embedding = "model.embed_tokens_per_layer";
  std::string per_layer_projection = "model.per_layer_model_projection";
  std::string per_layer_norm = "model.per_layer_projection_norm";
};

// Per-layer embeddings (PLE): a further input of `width` values for each token and layer, which the layer's
// PerLayerGateSpec reads. It is (sqrt(width) table[token] + norm(projection(embedding) / sqrt(hidden))) / sqrt(2).
struct PerLayerEmbeddingSpec {
  int64_t vocabulary = 0;  // At least the model's.
  int64_t width = 0;
};

// logits = soft_cap * tanh(z / soft_cap), or z if the cap is zero, where z = scale * W x + bias.
struct HeadSpec {
  bool bias = false;
  float soft_cap = 0;
  float scale = 1;
};

// A reward model's head.
inline constexpr const char* kScoreHead = "score";
// PPO's scalar head. It is kept in checkpoints, and is no part of the tuned model.
inline constexpr const char* kValueHead = "v_head.summary";

// What a tensor adds to a count of parameters, which leaves out buffers.
inline int64_t parameters_in(const TensorInfo& tensor) {
  return tensor.name.ends_with(kLayerScalar) ? 0 : tensor.rows() * tensor.cols();
}

struct ModelSpec {
  std::string family;  // config.json's model_type
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  std::vector<LayerSpec> layers;
  NormSpec norm;  // Of every norm in the model.
  float embedding_scale = 1;
  std::optional<int32_t> padding_token;  // Its embedding gets no gradient from the lookup.
  std::optional<PerLayerEmbeddingSpec> per_layer_embedding;
  bool tied_head = false;
  bool has_token_head = true;  // A reward model has none.
  HeadSpec head;
  // A head of one output, [1, hidden]: a reward's or a value's. Its module's name, or empty for none.
  std::string scalar_head;
  bool scalar_head_bias = false;
  DecoderNames names;
  std::vector<std::string> default_lora_targets{"q_proj", "v_proj"};
  bool all_linear_has_experts = true;  // Whether PEFT's all-linear adapts them.

  float initial_deviation = 0.02F;
  DType declared_type = DType::kFp32;
  bool quantised = false;           // The stored weights are bitsandbytes' NF4.
  double router_aux_loss_coef = 0;  // The weight of the experts' balancing loss.
  bool output_router_logits = false;
  std::string dropout_key;              // A key of config.json that asks for dropout, if there is one.
  std::optional<int64_t> positions;     // max_position_embeddings
  std::optional<int64_t> longest_text;  // The least RopeSpec::longest_text.

  std::string block_prefix(size_t layer) const { return names.blocks + std::to_string(layer) + "."; }
  std::optional<int64_t> usable_positions() const { return longest_text ? longest_text : positions; }
  std::vector<AttentionSpec> attentions() const;
  int most_heads() const;
  bool has_experts() const;
  std::optional<WeightFormat> stored_expert_format() const;  // All layers' experts have the same.

  // By their whole names.
  std::vector<LinearModule> linear_modules() const;
  std::vector<std::string> norm_modules() const;
  std::vector<std::string> embedding_modules() const;
  // Those that are quantised on request: all but the routers, and but experts that have a stored_format.
  std::vector<std::string> projections() const;
  // Those that all-linear means.
  std::vector<std::string> all_linear() const;
};

}  // namespace preftune::spec
