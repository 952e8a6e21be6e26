// gpt-oss: attention with sinks, and a window in every other layer. Its experts have biases and a clamped SwiGLU, and
// are published fused, transposed and interleaved, most often in MXFP4.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_gpt_oss(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  read_attention_bias(config, model);
  // A softmax over the top k logits equals their probabilities, scaled to sum to 1.
  spec::RouterSpec router = read_router(config, model);
  router.name = "mlp.router";
  router.bias = true;
  // transformers does not read hidden_act here.
  const spec::MlpSpec expert{.inner = config.get<int64_t>("intermediate_size"),
                             .activation = op::Activation::kClampedSwiglu,
                             .clamp = {config.get<float>("swiglu_alpha"), config.get<float>("swiglu_limit")},
                             .bias = true,
                             .gate = "gate_up_proj",
                             .up = "gate_up_proj",
                             .down = "down_proj"};
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::LayerSpec& layer = model.layers[i];
    layer.attention().sinks = "self_attn.sinks";
    if (is_sliding(config, i, i % 2 == 0)) layer.attention().window = config.get_or_zero<int>("sliding_window");
    layer.ffn = spec::MoeSpec{router, expert};
  }
  model.all_linear_has_experts = false;
  return model;
}

}  // namespace

Family gpt_oss() {
  return {
      .language_model_class = "GptOssForCausalLM",
      .classifier_class = "GptOssForSequenceClassification",
      .defaults = R"({"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
                        "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4,
                        "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "max_position_embeddings": 131072,
                        "rope_theta": 150000.0,
                        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": false,
                                            "original_max_position_embeddings": 4096}})",
      .describe = describe_gpt_oss,
      .weights = {.fused_experts =
                      {{.stored = "gate_up_proj", .parts = {"gate_up_proj"}, .transposed = true, .interleaved = true},
                       {.stored = "down_proj", .parts = {"down_proj"}, .transposed = true}},
                  .written_fused = WeightMap::WrittenFused::kModelsAndAdapters,
                  .router = ".mlp.router"}};
}

}  // namespace preftune::hf::families
