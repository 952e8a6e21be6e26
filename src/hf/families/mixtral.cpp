// Mixtral: Mistral with a mixture of experts in every layer.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_mixtral(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  spec::RouterSpec router = read_router(config, model);
  router.name = "block_sparse_moe.gate";
  for (spec::LayerSpec& layer : model.layers) {
    layer.attention().window = config.get_or_zero<int>("sliding_window");
    const spec::MlpSpec expert{
        .inner = layer.mlp().inner, .activation = layer.mlp().activation, .gate = "w1", .up = "w3", .down = "w2"};
    layer.ffn = spec::MoeSpec{router, expert, "block_sparse_moe.experts."};
  }
  return model;
}

}  // namespace

Family mixtral() {
  return {.language_model_class = "MixtralForCausalLM",
          .classifier_class = "MixtralForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
                        "num_experts_per_tok": 2})",
          .describe = describe_mixtral,
          .weights = {.aliases = {{".mlp.", ".block_sparse_moe."}},
                      .fused_experts = {{"gate_up_proj", {"w1", "w3"}}, {"down_proj", {"w2"}}}}};
}

}  // namespace preftune::hf::families
