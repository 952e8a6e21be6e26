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
  int unrotated_pairs = 0;  // Proportional RoPE: so many of the slowest pairs have a frequency of zero.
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

// Keys and values that one layer computes, after their norms and rotation, and that later layers use as their own.
struct KvSharing {
  enum class Role : uint8_t { kNone, kStores, kReuses };

  Role role = Role::kNone;
  int layer = 0;  // The one that stores them.
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;     // Multiplies the scores.
  float soft_cap = 0;  // If positive, a scaled score z becomes soft_cap * tanh(z / soft_cap).
  int window = 0;      // If positive, a token sees only so many, itself included.
  RopeSpec rope;
  QkNorm qk_norm = QkNorm::kNone;
  bool v_norm = false;  // An RMSNorm of each head of v, without a weight.
  KvSharing kv_sharing;
  // Whether `q` also makes a gate, with its rows ordered [head][q, gate][value]. The gate's sigmoid multiplies the
  // heads' outputs.
  bool output_gate = false;
  bool qkv_bias = false;
  bool out_bias = false;

  std::string q = "self_attn.q_proj";
  std::string k = "self_attn.k_proj";
  std::string v = "self_attn.v_proj";  // If empty, the values are the keys as they leave their projection.
  std::string out = "self_attn.o_proj";
  std::string fused_qkv;  // If set, one module in place of q, k and v, with its rows ordered [head][q, k, v][value].
  std::string q_norm = "self_attn.q_norm";
  std::string k_norm = "self_attn.k_norm";
  std::string sinks;  // If set, the name of a tensor with an attention sink for each head.

  bool reuses_kv() const { return kv_sharing.role == KvSharing::Role::kReuses; }  // Then it has no k, v or k_norm.
};

// A gated delta net: out(norm(rule(convolution(qkv x), a x, b x)) * silu(z x)), with the operations of
// backend/delta_operations.h. The norm is an RMSNorm of each value head, with no offset to its weight.
struct DeltaNetSpec {
  int key_heads = 0;
  int value_heads = 0;  // A multiple of key_heads.
  int key_size = 0;
  int value_size = 0;
  int convolution_width = 0;
  // Whether qkv and z are one module, with its rows ordered [key head][q, k, v, z], and b and a another, ordered
  // [key head][b, a].
  bool grouped_by_key_head = false;

  std::string qkv = "linear_attn.in_proj_qkv";
  std::string z = "linear_attn.in_proj_z";
  std::string b = "linear_attn.in_proj_b";
  std::string a = "linear_attn.in_proj_a";
  std::string out = "linear_attn.out_proj";
  std::string convolution = "linear_attn.conv1d";
  std::string norm = "linear_attn.norm";
  // These two name tensors, and not modules.
  std::string log_rate = "linear_attn.A_log";
  std::string a_bias = "linear_attn.dt_bias";

  int64_t key_width() const { return int64_t{key_heads} * key_size; }
  int64_t value_width() const { return int64_t{value_heads} * value_size; }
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
  std::string expert_scales;  // If set, a tensor with a factor for each expert, which then multiplies its weights.
};

// An MLP without biases that every token takes, weighted by sigmoid(gate x).
struct SharedExpertSpec {
  MlpSpec mlp;
  std::string gate = "mlp.shared_expert_gate";
};

// A mixture of experts. The names in `expert` follow `prefix`, the expert's number and a dot.
struct MoeSpec {
  RouterSpec router;
  MlpSpec expert;
  std::string prefix = "mlp.experts.";
  // A format in which the experts' matrices are published, and in which they are held for as long as they are frozen.
  std::optional<WeightFormat> stored_format;
  std::optional<SharedExpertSpec> shared;
};

// The norms on a sublayer's input and on its output. An empty name is no norm.
struct NormPlacement {
  std::string pre;
  std::string post;
};

// post(mlp(pre x)) + post(moe(pre x)), with all four norms. The router reads router_norm(x) / sqrt(hidden).
struct MlpAndMoeSpec {
  MlpSpec mlp;
  MoeSpec moe;
  NormPlacement mlp_norms;
  NormPlacement moe_norms;
  std::string router_norm = "router.scale";  // The whole name of that RMSNorm's weight.
};

// down(activation(gate x) * e), where e is the layer's part of the per-layer embeddings.
struct PerLayerGateSpec {
  int64_t width = 0;  // Of e.
  op::Activation activation = op::Activation::kSilu;

  std::string gate = "per_layer_input_gate";
  std::string down = "per_layer_projection";
  NormPlacement norms{.post = "post_per_layer_input_norm"};
};

// A buffer of one value, inside a layer: it is stored with the weights, but never trained.
inline constexpr const char* kLayerScalar = "layer_scalar";

//   serial     x += s * post(mixer(pre x));   x += s * post(ffn(pre x))
//   parallel   x += s * post(mixer(pre x)) + s * post(ffn(pre x))
// In a parallel layer, an ffn without a `pre` norm shares the mixer's. A per-layer gate is a third serial branch.
struct LayerSpec {
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  std::variant<MlpSpec, MoeSpec, MlpAndMoeSpec> ffn;
  NormPlacement mixer_norms{.pre = "input_layernorm"};
  NormPlacement ffn_norms{.pre = "post_attention_layernorm"};
  bool parallel = false;
  float residual_scale = 1;  // s
  std::optional<PerLayerGateSpec> per_layer_gate;
  bool has_scalar = false;  // Whether x is multiplied by kLayerScalar at the end.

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
std::vector<LinearModule> linear_modules_of(const DeltaNetSpec& net, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const MlpSpec& mlp, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const MoeSpec& moe, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const MlpAndMoeSpec& both, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const PerLayerGateSpec& gate, int64_t hidden);
std::vector<LinearModule> linear_modules_of(const LayerSpec& layer, int64_t hidden);

std::vector<std::string> norm_modules_of(const LayerSpec& layer);

}  // namespace preftune::spec
