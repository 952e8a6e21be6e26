#include "hf/qwen_parts.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backend/delta_operations.h"
#include "hf/llama_parts.h"

namespace preftune::hf {
namespace {

int read_head_size(const ConfigFields& config, const char* key) {
  const int size = config.get<int>(key, 128);
  if (size % op::DeltaRule::kSizeStep != 0 || size > op::DeltaRule::kMostSize)
    config.refuse(key, fmt::format("a multiple of {} up to {}", op::DeltaRule::kSizeStep, op::DeltaRule::kMostSize));
  return size;
}

spec::DeltaNetSpec read_delta_net(const ConfigFields& config, op::Activation activation) {
  const spec::DeltaNetSpec net{.key_heads = config.get<int>("linear_num_key_heads", 16),
                               .value_heads = config.get<int>("linear_num_value_heads", 32),
                               .key_size = read_head_size(config, "linear_key_head_dim"),
                               .value_size = read_head_size(config, "linear_value_head_dim"),
                               .convolution_width = config.get<int>("linear_conv_kernel_dim", 4)};
  if (net.value_heads % net.key_heads != 0)
    config.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads");
  if (net.convolution_width < 2 || net.convolution_width > op::Convolution::kMostWidth)
    config.refuse("linear_conv_kernel_dim", fmt::format("from 2 to {}", op::Convolution::kMostWidth));
  if (activation != op::Activation::kSilu) config.refuse("hidden_act", "silu");
  return net;
}

bool is_linear(const ConfigFields& config, size_t layer) {
  if (!config.has("layer_types")) return (layer + 1) % config.get<int>("full_attention_interval", 4) != 0;
  const nlohmann::json& types = config.raw("layer_types");
  if (!types.is_array() || types.size() <= layer) config.refuse("layer_types", "a list with an entry for each layer");
  if (types[layer] != "linear_attention" && types[layer] != "full_attention")
    config.refuse("layer_types", "a list of linear_attention and full_attention");
  return types[layer] == "linear_attention";
}

spec::MoeSpec experts_like(const spec::MlpSpec& mlp, const ConfigFields& config, const spec::RouterSpec& router) {
  return {router,
          {.inner = config.get<int64_t>("moe_intermediate_size"),
           .activation = mlp.activation,
           .gate = "gate_proj",
           .up = "up_proj",
           .down = "down_proj"}};
}

}  // namespace

// The three sections of its RoPE have the same positions in a text without images, so they are one RoPE here.
spec::ModelSpec read_qwen_hybrid(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config, {.partial_rope = true});
  read_attention_bias(config, model);
  model.norm.kind.weight_offset = 1;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::LayerSpec& layer = model.layers[i];
    layer.attention().qk_norm = spec::QkNorm::kEachHead;
    layer.attention().output_gate = true;
    if (is_linear(config, i)) layer.mixer = read_delta_net(config, layer.mlp().activation);
  }
  // PEFT has no default for these families. With q_proj and v_proj alone, most layers would have no adapter.
  if (model.attentions().empty()) model.default_lora_targets.clear();
  if (model.attentions().size() < model.layers.size()) model.default_lora_targets.emplace_back("in_proj_qkv");
  return model;
}

void read_sparse_layers(const ConfigFields& config, spec::ModelSpec& model, bool normalises) {
  spec::RouterSpec router = read_router(config, model);
  router.normalises = normalises;
  const std::vector<int64_t> dense_layers = config.whole_numbers("mlp_only_layers");
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    if (std::ranges::count(dense_layers, i) == 0 && (i + 1) % config.get<int>("decoder_sparse_step") == 0)
      model.layers[i].ffn = experts_like(model.layers[i].mlp(), config, router);
  }
}

void read_all_sparse(const ConfigFields& config, spec::ModelSpec& model) {
  const spec::RouterSpec router = read_router(config, model);
  for (spec::LayerSpec& layer : model.layers) layer.ffn = experts_like(layer.mlp(), config, router);
}

void read_shared_experts(const ConfigFields& config, spec::ModelSpec& model) {
  for (spec::LayerSpec& layer : model.layers) {
    auto* const moe = std::get_if<spec::MoeSpec>(&layer.ffn);
    if (moe == nullptr) continue;
    moe->shared = spec::SharedExpertSpec{{.inner = config.get<int64_t>("shared_expert_intermediate_size"),
                                          .activation = moe->expert.activation,
                                          .gate = "mlp.shared_expert.gate_proj",
                                          .up = "mlp.shared_expert.up_proj",
                                          .down = "mlp.shared_expert.down_proj"}};
  }
}

WeightMap qwen_experts_map(WeightMap::WrittenFused written) {
  return {.fused_experts = {{"gate_up_proj", {"gate_proj", "up_proj"}}, {"down_proj", {"down_proj"}}},
          .written_fused = written,
          .router = "mlp.gate"};
}

Family as_qwen_text_model(Family family) {
  family.weights.aliases = {{"model.language_model.", "model."}};
  family.weights.pass_through = {"model.visual.", "mtp."};
  return family;
}

Family with_qwen_vision_tower(Family family) {
  family.defaults = R"({"tie_word_embeddings": false})";
  family.imposed_word_pattern = kQwenWordPattern;
  family.names = {.embedding = "model.language_model.embed_tokens",
                  .blocks = "model.language_model.layers.",
                  .final_norm = "model.language_model.norm"};
  // An adapter has these names if its base was loaded by AutoModelForCausalLM, which leaves out the tower.
  for (const char* part : {"layers.", "embed_tokens.", "norm."})
    family.weights.aliases.push_back({std::string("model.") + part, std::string("model.language_model.") + part});
  family.weights.pass_through = {"model.visual.", "mtp."};
  return family;
}

}  // namespace preftune::hf
