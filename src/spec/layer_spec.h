// One layer of a decoder, as plain data. Names are those of modules inside the layer, without ".weight". Neighbouring
// projections with the same name are one stored module, which holds their outputs one after the other.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/operations.h"

namespace preftune::spec {

// RMSNorm, or LayerNorm, which also has a bias.
struct NormSpec {
  op::NormKind kind;
  float epsilon = 0;
};

// Rotary position embeddings (RoPE), and the ways of stretching them for long contexts.
struct RopeSpec {
  enum class Scaling : uint8_t { kNone, kLinear, kLlama3, kYarn, kLongRope };

  int width = 0;  // How many values of a head are rotated. Zero: the layer has no positions (NoPE).
  double theta = 0;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  double original_length = 0;
  double low_frequency_factor = 0;   // llama3
  double high_frequency_factor = 0;  // llama3
  double beta_fast = 0;              // yarn
  double beta_slow = 0;              // yarn
  bool truncate = true;              // yarn: whether its ramp starts and ends at whole pairs
  double amplitude = 1;              // yarn and longrope: multiplies cosines and sines
  std::vector<double> pair_factors;  // longrope: one for each pair, in place of `factor`
  // Queries are multiplied by 1 + query_log_scale * ln(1 + floor(position / original_length)). It needs whole heads to
  // be rotated.
  double query_log_scale = 0;
  // Set where the rotation would change beyond a length (dynamic or longrope), which makes a row depend on its batch.
  std::optional<int64_t> longest_text;

  bool operator==(const RopeSpec&) const = default;
};

// What the norms of q and k, which come before the rotation, run over.
enum class QkNorm : uint8_t { kNone, kEachHead, kAllHeads };

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;     // Multiplies the scores.
  float soft_cap = 0;  // If positive, a scaled score z becomes soft_cap * tanh(z / soft_cap).
  int window = 0;      // If positive, a token sees only so many, itself included.
  RopeSpec rope;
  QkNorm qk_norm = QkNorm::kNone;
  bool qkv_bias = false;
  bool out_bias = false;

  std::string q = "self_attn.q_proj";
  std::string k = "self_attn.k_proj";
  std::string v = "self_attn.v_proj";
  std::string out = "self_attn.o_proj";
  std::string fused_qkv;  // If set, one module in place of q, k and v, with its rows ordered [head][q, k, v][value].
  std::string q_norm = "self_attn.q_norm";
  std::string k_norm = "self_attn.k_norm";
  std::string sinks;  // If set, the name of a tensor with an attention sink for each head.
};

// down(activation(gate x) * up x), or down(activation(up x)) if `gate` is empty.
struct MlpSpec {
  int64_t inner = 0;
  op::Activation activation = op::Activation::kSilu;
  op::SwigluClamp clamp;  // Of Activation::kClampedSwiglu.
  bool bias = false;

  std::string gate = "mlp.gate_proj";
  std::string up = "mlp.up_proj";
  std::string down = "mlp.down_proj";
};

// A softmax over the experts, of which each token takes the `top_k` likeliest.
struct RouterSpec {
  int experts = 0;
  int top_k = 0;
  bool normalises = true;  // Whether a token's top_k probabilities are scaled to sum to 1.
  std::string name = "mlp.gate";
  bool bias = false;
};

// A mixture of experts. The names in `expert` follow `prefix`, the expert's number and a dot.
struct MoeSpec {
  RouterSpec router;
  MlpSpec expert;
  std::string prefix = "mlp.experts.";
  // A format in which the experts' matrices are published, and in which they are held for as long as they are frozen.
  std::optional<WeightFormat> stored_format;
};

// The norms on a sublayer's input and on its output. An empty name is no norm.
struct NormPlacement {
  std::string pre;
  std::string post;
};

//   serial     x += s * post(mixer(pre x));   x += s * post(ffn(pre x))
//   parallel   x += s * post(mixer(pre x)) + s * post(ffn(pre x))
// In a parallel layer, an ffn without a `pre` norm shares the mixer's.
struct LayerSpec {
  std::variant<AttentionSpec> mixer;
  std::variant<MlpSpec, MoeSpec> ffn;
  NormPlacement mixer_norms{.pre = "input_layernorm"};
  NormPlacement ffn_norms{.pre = "post_attention_layernorm"};
  bool parallel = false;
  float residual_scale = 1;  // s

  // Each is for a layer that has such a sublayer.
  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }
  MlpSpec& mlp() { return std::get<MlpSpec>(ffn); }
};

// A sublayer's linear module, by its name inside the layer.
struct LinearModule {
  enum class Kind : uint8_t { kDense, kExpert, kRouter };

  std::string name;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Kind kind = Kind::kDense;
};

std::vector<LinearModule> linear_modules_of(const AttentionSpec& attention, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const MlpSpec& mlp, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const MoeSpec& moe, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const LayerSpec& layer, int64_t hidden);

std::vector<std::string> norm_modules_of(const LayerSpec& layer);

}  // namespace preftune::spec
