// Everything that makes the one decoder a particular model, and how it is read from config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "layers/attention.h"
#include "layers/mlp.h"
#include "model/rotary_table.h"

namespace preftune {

// Module names, without ".weight". A block's modules follow `blocks`, its number and a dot.
struct DecoderNames {
  std::string embedding, blocks, attention_norm, mlp_norm, final_norm, head;
};

struct ModelConfig {
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int layers = 0;
  float norm_epsilon = 0;
  AttentionSpec attention;
  RotarySpec rotary;
  MlpSpec mlp;
  bool tied_head = false;
  std::optional<int32_t> padding_token;
  DecoderNames names;

  float initial_deviation = 0;
  DType declared_type = DType::kFp32;
  // Set where the rotation would change beyond a length ("dynamic" scaling), which makes a row depend on its batch.
  std::optional<int64_t> longest_text;
};

// Reads the spellings of transformers 4 and 5. `origin` names the file in messages.
ModelConfig parse_model_config(const std::string& text, const std::string& origin);

}  // namespace preftune
