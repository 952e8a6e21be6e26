// Everything that makes the one decoder a particular model, and how it is read from config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/rotary_table.h"
#include "nn/attention.h"
#include "nn/head.h"
#include "nn/moe.h"
#include "nn/norm.h"

namespace preftune::model {

// Module names, without ".weight". A block's modules follow `blocks`, its number and a dot.
struct DecoderNames {
  std::string embedding, blocks, attention_norm;
  std::string mlp_norm;  // Empty where the MLP shares the attention's norm.
  std::string final_norm, head;
  std::string after_attention, after_mlp;  // A sandwich block's further norms.
};

// PPO's scalar head. It is kept in checkpoints, and is no part of the tuned model.
inline constexpr const char* kValueHead = "v_head.summary";

struct ModelSpec {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int layers = 0;
  nn::NormSpec norm;
  bool parallel_block = false;
  nn::AttentionSpec attention;
  std::vector<int> windows;  // For each layer; 0 for none.
  RotarySpec rotary;
  nn::MlpSpec mlp;
  nn::ExpertsSpec experts;
  bool scales_embedding = false;  // By the root of `hidden`.
  bool tied_head = false;
  bool has_token_head = true;  // A reward model has none.
  nn::HeadSpec head;
  // A head of one output, [1, hidden]: a reward's or a value's. Its module's name, or empty for none.
  std::string scalar_head;
  bool scalar_head_bias = false;
  std::optional<int32_t> padding_token;  // Its embedding gets no gradient from the lookup.
  DecoderNames names;
  std::vector<std::string> default_lora_targets;

  float initial_deviation = 0.02F;
  DType declared_type = DType::kFp32;
  bool quantised = false;             // The stored weights are bitsandbytes' NF4.
  std::optional<double> router_loss;  // Its coefficient, where the model asks for that loss.
  std::string dropout_key;            // A key of config.json that asks for dropout, if there is one.
  // Set where the rotation would change beyond a length (dynamic or longrope), which makes a row depend on its batch.
  std::optional<int64_t> longest_text;

  std::string block_prefix(int layer) const { return names.blocks + std::to_string(layer) + "."; }
  // The whole names of the blocks' linear modules, routers left out.
  std::vector<std::string> linear_modules() const;
};

// Reads the spellings of transformers 4 and 5. `origin` names the file in messages.
ModelSpec parse_model_config(const std::string& text, const std::string& origin);

}  // namespace preftune::model
