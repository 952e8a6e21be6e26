// Qwen3-Next: Qwen3.5-MoE's layers, with the delta net's projections grouped by key head.
#include "hf/qwen_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3_next(const ConfigFields& config) {
  spec::ModelSpec model = read_qwen_hybrid(config);
  read_sparse_layers(config, model, config.get<bool>("norm_topk_prob", true));
  read_shared_experts(config, model);
  for (spec::LayerSpec& layer : model.layers) {
    auto* const net = std::get_if<spec::DeltaNetSpec>(&layer.mixer);
    if (net == nullptr) continue;
    net->grouped_by_key_head = true;
    net->qkv = net->z = "linear_attn.in_proj_qkvz";
    net->b = net->a = "linear_attn.in_proj_ba";
    model.default_lora_targets.back() = "in_proj_qkvz";
  }
  return model;
}

}  // namespace

Family qwen3_next() {
  Family family{.language_model_class = "Qwen3NextForCausalLM",
                .classifier_class = "Qwen3NextForSequenceClassification",
                .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
                        "intermediate_size": 5632, "decoder_sparse_step": 1, "moe_intermediate_size": 512,
                        "shared_expert_intermediate_size": 512, "num_local_experts": 512, "num_experts_per_tok": 10})",
                .describe = describe_qwen3_next,
                .weights = qwen_experts_map(WeightMap::WrittenFused::kAdapters)};
  family.weights.pass_through = {"mtp."};
  return family;
}

}  // namespace preftune::hf::families
