// Each sublayer by itself, and then each way of putting a block together. A new one needs a row in one of the tables.
#include "model/decoder.h"
#include "model/finite_differences.h"
#include "nn/attention.h"
#include "nn/delta_net.h"
#include "nn/mlp.h"
#include "nn/mlp_and_moe.h"
#include "nn/moe.h"

namespace preftune::model {
namespace {

constexpr int64_t kHidden = 16;
const spec::NormSpec kRmsNorm{.epsilon = 1e-5F};
const spec::NormSpec kLayerNorm{.kind = {.layer_norm = true}, .epsilon = 1e-5F};

template <class Spec, class Change>
Spec with(Spec spec, const Change& change) {
  change(spec);
  return spec;
}

const spec::AttentionSpec kAttention{
    .heads = 4, .kv_heads = 2, .head_size = 8, .scale = 0.3F, .rope = {.width = 8, .theta = 100}};
const spec::DeltaNetSpec kDeltaNet{
    .key_heads = 2, .value_heads = 4, .key_size = 16, .value_size = 16, .convolution_width = 4};
const spec::MlpSpec kMlp{.inner = 24};
const spec::MoeSpec kMoe{.router = {.experts = 4, .top_k = 2},
                         .expert = {.inner = 8, .gate = "gate_proj", .up = "up_proj", .down = "down_proj"}};
const spec::MlpAndMoeSpec kMlpAndMoe{
    .mlp = kMlp,
    .moe = with(kMoe, [](spec::MoeSpec& m) { m.router.expert_scales = "per_expert_scale"; }),
    .mlp_norms = {"before_mlp", "after_mlp"},
    .moe_norms = {"before_moe", "after_moe"}};

// A prompt with two completions, and then a text by itself.
data::PackedTokens some_tokens() {
  data::PackedTokens tokens;
  const op::Segment prompt = tokens.append(data::Tokens{1, 2, 3, 4});
  tokens.segments.back().followers = 2;
  tokens.append(data::Tokens{5, 6, 7}, prompt);
  tokens.append(data::Tokens{8, 2}, prompt);
  tokens.append(data::Tokens{9, 3});
  for (size_t i = 0; i < tokens.ids.size(); ++i) tokens.dropout_keys.push_back(static_cast<int32_t>(7 * i));
  return tokens;
}

nn::PeftConfig tuning_for(bool lora) {
  if (!lora) return {.training = true, .residual_dropout = 0.2F};
  return {.training = true,
          .lora = nn::LoraSpec{.rank = 2,
                               .scale = 1.5F,
                               .dropout = 0.2F,
                               .targets = {"q_proj", "v_proj", "o_proj", "qkv", "gate", "gate_proj", "up_proj",
                                           "down_proj", "in_proj_qkv", "in_proj_a", "out_proj", "shared_expert_gate"}}};
}

struct SublayerCase {
  const char* name;
  std::variant<spec::AttentionSpec, spec::DeltaNetSpec, spec::MlpSpec, spec::MoeSpec, spec::MlpAndMoeSpec> spec;
  spec::NormSpec norm = kRmsNorm;
};

std::vector<SublayerCase> sublayer_cases() {
  using Attention = spec::AttentionSpec;
  return {
      {"attention", kAttention},
      {"attention without RoPE", with(kAttention, [](Attention& a) { a.rope = {}; })},
      {"attention with a window, a cap and biases", with(kAttention,
                                                         [](Attention& a) {
                                                           a.window = 3;
                                                           a.soft_cap = 2;
                                                           a.qkv_bias = a.out_bias = true;
                                                         })},
      {"attention with scaled queries", with(kAttention,
                                             [](Attention& a) {
                                               a.rope.query_log_scale = 0.5;
                                               a.rope.original_length = 2;
                                             })},
      {"attention with fused qkv and partial RoPE", with(kAttention,
                                                         [](Attention& a) {
                                                           a.kv_heads = a.heads;
                                                           a.fused_qkv = "qkv";
                                                           a.rope.width = 4;
                                                         })},
      {"attention with an RMSNorm of each head",
       with(kAttention, [](Attention& a) { a.qk_norm = spec::QkNorm::kEachHead; })},
      {"attention with a LayerNorm of each head",
       with(kAttention, [](Attention& a) { a.qk_norm = spec::QkNorm::kEachHead; }), kLayerNorm},
      {"attention with an RMSNorm of all heads",
       with(kAttention, [](Attention& a) { a.qk_norm = spec::QkNorm::kAllHeads; })},
      {"attention with sinks and a window", with(kAttention,
                                                 [](Attention& a) {
                                                   a.sinks = "sinks";
                                                   a.window = 3;
                                                 })},
      {"attention with a norm of its values", with(kAttention, [](Attention& a) { a.v_norm = true; })},
      {"attention whose values are its keys, and proportional RoPE", with(kAttention,
                                                                          [](Attention& a) {
                                                                            a.v = "";
                                                                            a.v_norm = true;
                                                                            a.qk_norm = spec::QkNorm::kEachHead;
                                                                            a.rope.unrotated_pairs = 3;
                                                                          })},
      {"attention with an output gate", with(kAttention, [](Attention& a) { a.output_gate = a.qkv_bias = true; })},
      {"gated delta net", kDeltaNet},
      {"gated delta net grouped by key head", with(kDeltaNet,
                                                   [](spec::DeltaNetSpec& net) {
                                                     net.grouped_by_key_head = true;
                                                     net.z = net.qkv;
                                                     net.b = net.a;
                                                   })},
      {"SwiGLU", kMlp},
      {"GeGLU", with(kMlp, [](spec::MlpSpec& m) { m.activation = op::Activation::kGeluTanh; })},
      {"MLP without a gate", spec::MlpSpec{.inner = 24, .activation = op::Activation::kGelu, .bias = true, .gate = ""}},
      {"experts", kMoe},
      {"experts with a scale each", kMlpAndMoe.moe},
      {"an MLP beside experts", kMlpAndMoe},
      {"experts and a shared one", with(kMoe, [](spec::MoeSpec& m) { m.shared = spec::SharedExpertSpec{kMlp}; })},
      {"experts with raw probabilities", with(kMoe, [](spec::MoeSpec& m) { m.router.normalises = false; })},
      {"experts with biases and a clamped SwiGLU", with(kMoe,
                                                        [](spec::MoeSpec& m) {
                                                          m.router.bias = m.expert.bias = true;
                                                          m.expert.activation = op::Activation::kClampedSwiglu;
                                                          m.expert.clamp = {.alpha = 1.702F, .limit = 1.5F};
                                                        })},
  };
}

std::unique_ptr<nn::Sublayer> make_sublayer(const nn::LayerContext& context, const SublayerCase& one,
                                            nn::RopeTables& rope) {
  if (const auto* attention = std::get_if<spec::AttentionSpec>(&one.spec))
    return std::make_unique<nn::Attention>(context, "", kHidden, *attention, one.norm, rope);
  if (const auto* net = std::get_if<spec::DeltaNetSpec>(&one.spec))
    return std::make_unique<nn::DeltaNet>(context, "", kHidden, *net, one.norm.epsilon);
  if (const auto* mlp = std::get_if<spec::MlpSpec>(&one.spec))
    return std::make_unique<nn::Mlp>(context, "", kHidden, *mlp);
  if (const auto* both = std::get_if<spec::MlpAndMoeSpec>(&one.spec))
    return std::make_unique<nn::MlpAndMoe>(context, "", kHidden, *both, one.norm);
  return std::make_unique<nn::Moe>(context, "", kHidden, std::get<spec::MoeSpec>(one.spec));
}

// `seen` multiplies the gradient that the backward pass is given, to stand for a fault in it.
std::map<std::string, double> errors_of(const SublayerCase& one, bool lora, float seen = 1) {
  GradientCheck check(tuning_for(lora));
  Device& device = check.device;
  nn::RopeTables rope(device);
  const std::unique_ptr<nn::Sublayer> sublayer = make_sublayer(check.context, one, rope);
  check.load();
  rope.reserve(16);
  const data::PackedTokens tokens = some_tokens();
  const nn::TokenLayout layout{.split = {device, check.mesh.tensor, false},
                               .segments = tokens.segments,
                               .positions = device.upload(view_of(tokens.positions)),
                               .dropout_keys = device.upload(view_of(tokens.dropout_keys))};
  const Buffer in = check.random("in", std::ssize(tokens.ids), kHidden);
  const Buffer weights = check.random("loss", in.rows, kHidden);
  std::unique_ptr<nn::Sublayer::Saved> saved;
  const auto loss = [&] { return GradientCheck::dot(sublayer->forward(in, layout, nullptr, saved), weights); };

  loss();
  const Buffer out_gradient = device.activations(in.rows, kHidden);
  device.run(op::Scale{out_gradient, weights, seen});
  const Buffer in_gradient = sublayer->backward(std::move(saved), layout, in, out_gradient);
  std::map<std::string, double> errors = check.parameter_errors(loss);
  errors["input"] = check.error_of(in, in_gradient, loss);
  return errors;
}

TEST(Gradients, EachSublayerAgreesWithFiniteDifferences) {
  for (const SublayerCase& one : sublayer_cases()) {
    for (const bool lora : {false, true})
      EXPECT_THAT(errors_of(one, lora), AreAllAccurate()) << one.name << (lora ? ", LoRA" : "");
  }
}

TEST(Gradients, AnErrorOfThreePercentIsFoundInEveryTensor) {
  for (const auto& [name, error] : errors_of({"SwiGLU", kMlp}, false, 1.03F))
    EXPECT_GT(error, kGradientTolerance) << name;
}

struct BlockCase {
  const char* name;
  spec::LayerSpec layer;
  spec::NormSpec norm = kRmsNorm;
  int reusing_layers = 0;  // After the usual two. They reuse the keys and values of the first.
};

std::vector<BlockCase> block_cases() {
  return {
      {"pre-norm", {kAttention, kMlp}},
      {"pre-norm with experts", {kAttention, kMoe}},
      {"pre-norm with a delta net", {kDeltaNet, kMlp}},
      {"post-norm", {kAttention, kMlp, {.post = "a"}, {.post = "b"}}},
      {"sandwich", {kAttention, kMlp, {"a", "b"}, {"c", "d"}}, {.kind = {.weight_offset = 1}, .epsilon = 1e-5F}},
      {"parallel", {.mixer = kAttention, .ffn = kMlp, .parallel = true}, kLayerNorm},
      {"parallel behind one norm", {.mixer = kAttention, .ffn = kMlp, .ffn_norms = {}, .parallel = true}, kLayerNorm},
      {"scaled branches", {.mixer = kAttention, .ffn = kMlp, .residual_scale = 0.4F}},
      {"an MLP beside experts", {.mixer = kAttention, .ffn = kMlpAndMoe, .ffn_norms = {.post = "a"}}},
      {"a layer scalar", {.mixer = kAttention, .ffn = kMlp, .has_scalar = true}},
      {"per-layer embeddings",
       {.mixer = kAttention, .ffn = kMlp, .per_layer_gate = spec::PerLayerGateSpec{.width = 8}}},
      {"shared keys and values", {kAttention, kMlp}, kRmsNorm, 2},
  };
}

spec::ModelSpec model_of(const BlockCase& one) {
  spec::ModelSpec model{.vocabulary = 11,
                        .hidden = kHidden,
                        .layers = {one.layer, one.layer},
                        .norm = one.norm,
                        .embedding_scale = 3,
                        .head = {.bias = true, .soft_cap = 4, .scale = 0.5F}};
  if (one.layer.per_layer_gate) model.per_layer_embedding = {model.vocabulary, one.layer.per_layer_gate->width};
  for (int i = 0; i < one.reusing_layers; ++i) {
    model.layers.front().attention().kv_sharing.role = spec::KvSharing::Role::kStores;
    model.layers.emplace_back(one.layer).attention().kv_sharing.role = spec::KvSharing::Role::kReuses;
  }
  return model;
}

// Through the embedding, such blocks and the head.
std::map<std::string, double> errors_of(const BlockCase& one, nn::Keep keep) {
  GradientCheck check(tuning_for(false));
  Decoder decoder(check.context, model_of(one));
  check.load();
  const data::PackedTokens tokens = some_tokens();
  const data::Targets targets{{3, 4, 5, 3, 7, 9}, {5, 6, 7, 8, 2, 3}};
  const std::vector<float> weights{1, -2, 3, 1, 2, -1};
  nn::Readback readback(check.device);

  Decoder::Saved saved = decoder.forward(tokens, {keep});
  nn::Head::Saved head = decoder.head().forward(saved.hidden(), targets, 4, readback);
  params::GradReducer reducer(check.parameters, check.mesh, check.device);
  decoder.backward(
      std::move(saved),
      [&](const Tensor& gradient) { decoder.head().backward(std::move(head), targets, weights, gradient); }, reducer);
  std::map<std::string, double> errors = check.parameter_errors([&] {
    const Decoder::Saved pass = decoder.forward(tokens, {});
    const std::vector<float> logprobs = decoder.head().forward(pass.hidden(), targets, 4, readback).logprobs;
    return GradientCheck::dot(view_of(logprobs), view_of(weights));
  });
  std::erase_if(errors, [](const auto& error) { return error.first.ends_with(spec::kLayerScalar); });  // A buffer.
  return errors;
}

TEST(Gradients, EachKindOfBlockAgreesWithFiniteDifferencesWhateverIsRecomputed) {
  for (const BlockCase& one : block_cases()) {
    for (const nn::Keep keep : {nn::Keep::kEverything, nn::Keep::kForSelectiveRecompute, nn::Keep::kForFullRecompute})
      EXPECT_THAT(errors_of(one, keep), AreAllAccurate()) << one.name << ", keeping " << static_cast<int>(keep);
  }
}

}  // namespace
}  // namespace preftune::model
