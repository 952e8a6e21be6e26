#include "hf/gemma4_parts.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "hf/llama_parts.h"
#include "hf/rope_config.h"

namespace preftune::hf {
namespace {

constexpr const char* kPerLayerConfig = "per_layer_config";
constexpr const char* kSharedLayers = "num_kv_shared_layers";

// transformers makes the last layer a full one, whatever layer_types says.
bool slides(const ConfigFields& config, size_t layer, const spec::ModelSpec& model) {
  constexpr size_t kPeriod = 6;
  return is_sliding(config, layer, (layer + 1) % kPeriod != 0) && layer + 1 < model.layers.size();
}

void read_head_size(const ConfigFields& fields, const char* key, spec::AttentionSpec& attention) {
  attention.head_size = fields.get<int>(key, attention.head_size);
  if (attention.head_size % 2 != 0) fields.refuse(key, "even");
}

void read_kv_heads(const ConfigFields& fields, const char* key, spec::AttentionSpec& attention) {
  attention.kv_heads = fields.get<int>(key, attention.kv_heads);
  if (attention.heads % attention.kv_heads != 0) fields.refuse(key, "a divisor of num_attention_heads");
}

void read_per_layer_config(const ConfigFields& config, spec::ModelSpec& model) {
  const ConfigFields layers = config.nested(kPerLayerConfig);
  for (const auto& [number, overrides] : config.raw(kPerLayerConfig).items()) {
    size_t layer = 0;
    const auto [end, failure] = std::from_chars(number.data(), number.data() + number.size(), layer);
    if (failure != std::errc() || end != number.data() + number.size() || layer >= model.layers.size())
      config.refuse(kPerLayerConfig, "an object whose keys are numbers of layers");
    const ConfigFields own = layers.nested(number.c_str());
    for (const auto& [key, value] : overrides.items()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        own.refuse(key.c_str(), "absent from per_layer_config, which may set head_dim and num_key_value_heads");
    }
    read_head_size(own, "head_dim", model.layers[layer].attention());
    read_kv_heads(own, "num_key_value_heads", model.layers[layer].attention());
  }
}

}  // namespace

void read_attention_by_layer(const ConfigFields& config, spec::ModelSpec& model) {
  const bool by_layer = config.is_given(kPerLayerConfig) || config.is_null(kPerLayerConfig);
  if (by_layer) read_per_layer_config(config, model);
  const bool keys_are_values = config.get<bool>("attention_k_eq_v", false);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::AttentionSpec& attention = model.layers[i].attention();
    const bool sliding = slides(config, i, model);
    if (sliding) attention.window = config.get<int>("sliding_window");
    if (!sliding && !by_layer) read_head_size(config, "global_head_dim", attention);
    if (!sliding && !by_layer && keys_are_values) read_kv_heads(config, "num_global_key_value_heads", attention);
    if (!sliding && keys_are_values) attention.v = "";
    attention.rope =
        read_rope_of_layer_type(config, attention.head_size, sliding ? "sliding_attention" : "full_attention");
  }
}

// A layer reuses the keys and values of the last layer of its kind that has its own.
void read_kv_sharing(const ConfigFields& config, spec::ModelSpec& model) {
  const int layers = static_cast<int>(model.layers.size());
  const int first = layers - config.get_or_zero<int>(kSharedLayers);
  if (first <= 0) config.refuse(kSharedLayers, "below num_hidden_layers");
  for (int i = first; i < layers; ++i) {
    spec::AttentionSpec& attention = model.layers[i].attention();
    int source = first - 1;
    while (source >= 0 && model.layers[source].attention().window != attention.window) --source;
    if (source < 0) config.refuse(kSharedLayers, "small enough to leave an earlier layer of each kind in layer_types");
    spec::AttentionSpec& stores = model.layers[source].attention();
    if (stores.head_size != attention.head_size || stores.kv_heads != attention.kv_heads)
      config.refuse(kPerLayerConfig, fmt::format("alike for layers {} and {}, which share keys and values", source, i));
    stores.kv_sharing = {spec::KvSharing::Role::kStores, source};
    attention.kv_sharing = {spec::KvSharing::Role::kReuses, source};
    if (config.get<bool>("use_double_wide_mlp", false)) model.layers[i].mlp().inner *= 2;
  }
}

void read_per_layer_embedding(const ConfigFields& config, spec::ModelSpec& model) {
  const auto width = config.get_or_zero<int64_t>("hidden_size_per_layer_input");
  if (width == 0) return;
  const auto vocabulary = config.get<int64_t>("vocab_size_per_layer_input");
  if (vocabulary < model.vocabulary) config.refuse("vocab_size_per_layer_input", "at least vocab_size");
  model.per_layer_embedding = {vocabulary, width};
  for (spec::LayerSpec& layer : model.layers)
    layer.per_layer_gate = spec::PerLayerGateSpec{.width = width, .activation = layer.mlp().activation};
}

std::vector<std::string> unused_kv_modules(const spec::ModelSpec& model) {
  const spec::AttentionSpec usual;
  const std::vector<spec::AttentionSpec> attentions = model.attentions();
  std::vector<std::string> starts;
  for (size_t i = 0; i < attentions.size(); ++i) {
    if (!attentions[i].reuses_kv()) continue;
    for (const std::string& module : {usual.k, usual.v, usual.k_norm, std::string("self_attn.v_norm")})
      starts.push_back(fmt::format("{}{}.", model.block_prefix(i), module));
  }
  return starts;
}

}  // namespace preftune::hf
