#include "hf/llama_parts.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "hf/rope_config.h"

namespace preftune::hf {
namespace {

constexpr int kMostLayers = 4096;
constexpr int kMostExperts = 4096;

spec::AttentionSpec read_attention(const ConfigFields& config, const LlamaKeys& keys, int64_t hidden) {
  spec::AttentionSpec attention{.heads = config.get<int>("num_attention_heads")};
  if (keys.grouped_queries) {
    attention.kv_heads = config.get_or_zero<int>("num_key_value_heads");
    attention.head_size = config.get<int>("head_dim", 0);
  }
  if (attention.kv_heads == 0) attention.kv_heads = attention.heads;
  if (attention.heads % attention.kv_heads != 0)
    config.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  if (attention.head_size == 0) attention.head_size = static_cast<int>(hidden / attention.heads);
  if (attention.head_size == 0 || attention.head_size % 2 != 0) {
    config.refuse("head_dim", "even (it defaults to hidden_size / num_attention_heads)");
  }
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_size));
  attention.rope = read_rope(config, attention.head_size, keys.partial_rope);
  return attention;
}

op::Activation read_activation(const ConfigFields& config, const char* key) {
  const auto name = config.get<std::string>(key, "silu");
  if (name == "silu" || name == "swish") return op::Activation::kSilu;
  if (name == "gelu") return op::Activation::kGelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return op::Activation::kGeluTanh;
  config.refuse(key, "silu, gelu, gelu_new, gelu_fast or gelu_pytorch_tanh");
}

std::optional<int32_t> read_padding_token(const ConfigFields& config, int64_t vocabulary) {
  if (config.is_null("pad_token_id") || !config.has("pad_token_id")) return std::nullopt;
  if (!config.raw("pad_token_id").is_number_integer()) config.refuse("pad_token_id", "a whole number");
  const auto token = config.raw("pad_token_id").get<int64_t>();
  return static_cast<int32_t>(token < 0 ? token + vocabulary : token);  // As PyTorch counts.
}

}  // namespace

spec::ModelSpec read_llama(const ConfigFields& config, const LlamaKeys& keys) {
  spec::ModelSpec model{.vocabulary = config.get<int64_t>("vocab_size"), .hidden = config.get<int64_t>("hidden_size")};
  const int layers = config.get<int>("num_hidden_layers");
  if (layers > kMostLayers) config.refuse("num_hidden_layers", fmt::format("at most {}", kMostLayers));
  model.layers.assign(layers, {.mixer = read_attention(config, keys, model.hidden),
                               .ffn = spec::MlpSpec{.inner = config.get<int64_t>("intermediate_size"),
                                                    .activation = read_activation(config, keys.activation)}});
  model.norm.epsilon = config.get<float>(keys.epsilon, 1e-6F);
  model.tied_head = config.get<bool>("tie_word_embeddings", false);
  model.padding_token = read_padding_token(config, model.vocabulary);
  model.initial_deviation = config.get<float>("initializer_range", model.initial_deviation);
  if (config.raw("max_position_embeddings").is_number_integer() && config.raw("max_position_embeddings") > 0)
    model.positions = config.raw("max_position_embeddings").get<int64_t>();
  for (const char* key : {"attention_dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop"}) {
    if (config.has(key) && config.raw(key) != 0) model.dropout_key = key;
  }
  // With "vision", only an image's tokens see later ones.
  if (const nlohmann::json& both_ways = config.raw("use_bidirectional_attention");
      !both_ways.is_null() && both_ways != false && both_ways != "vision") {
    config.refuse("use_bidirectional_attention", both_ways.is_string() ? "null or vision" : "false");
  }
  return model;
}

void read_attention_bias(const ConfigFields& config, spec::ModelSpec& model) {
  for (spec::LayerSpec& layer : model.layers)
    layer.attention().qkv_bias = layer.attention().out_bias = config.get<bool>("attention_bias", false);
}

void read_mlp_bias(const ConfigFields& config, spec::ModelSpec& model) {
  for (spec::LayerSpec& layer : model.layers) layer.mlp().bias = config.get<bool>("mlp_bias", false);
}

bool is_sliding(const ConfigFields& config, size_t layer, bool otherwise) {
  if (!config.has("layer_types")) return otherwise;
  const nlohmann::json& types = config.raw("layer_types");
  if (!types.is_array() || types.size() <= layer) config.refuse("layer_types", "a list with an entry for each layer");
  if (types[layer] != "sliding_attention" && types[layer] != "full_attention")
    config.refuse("layer_types", "a list of sliding_attention and full_attention");
  return types[layer] == "sliding_attention";
}

void read_upper_windows(const ConfigFields& config, spec::ModelSpec& model) {
  if (!config.get<bool>("use_sliding_window", false)) return;
  const auto first = static_cast<size_t>(config.get_or_zero<int>("max_window_layers"));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    if (is_sliding(config, i, i >= first))
      model.layers[i].attention().window = config.get_or_zero<int>("sliding_window");
  }
}

spec::RouterSpec read_router(const ConfigFields& config, spec::ModelSpec& model, const char* top_k) {
  const char* count = config.either("num_experts", "num_local_experts");
  const spec::RouterSpec router{.experts = config.get<int>(count), .top_k = config.get<int>(top_k)};
  if (router.experts > kMostExperts) config.refuse(count, fmt::format("at most {}", kMostExperts));
  if (router.top_k > router.experts) config.refuse(top_k, fmt::format("at most {}", count));
  if (config.get_or_zero<double>("router_jitter_noise") != 0) config.refuse("router_jitter_noise", "0");
  model.output_router_logits = config.get<bool>("output_router_logits", false);
  model.router_aux_loss_coef =
      config.has("router_aux_loss_coef") ? config.get_or_zero<double>("router_aux_loss_coef") : 0.001;
  return router;
}

spec::ModelSpec read_text_part(const ConfigFields& config, const char* text_type) {
  if (!config.has("text_config")) config.refuse("text_config", "an object");
  const ConfigFields text = config.nested("text_config");
  const Family* family = family_of(text.get<std::string>("model_type", text_type));
  if (family != family_of(text_type) &&
      (family == nullptr || !family->weights.prefixes.empty() || !family->weights.fused_experts.empty()))
    text.refuse("model_type", fmt::format("that of a supported dense text model, such as {}", text_type));
  const nlohmann::json defaults = nlohmann::json::parse(family->defaults);
  spec::ModelSpec model = family->describe(text.with_defaults(defaults));
  model.tied_head = config.get<bool>("tie_word_embeddings", model.tied_head);
  return model;
}

Family with_vision_tower(Family family) {
  family.names = {.embedding = "model.language_model.embed_tokens",
                  .blocks = "model.language_model.layers.",
                  .final_norm = "model.language_model.norm"};
  family.weights = {.prefixes = {{"language_model.model.", "model.language_model."},
                                 {"language_model.lm_head.", "lm_head."},
                                 {"vision_tower.", "model.vision_tower."},
                                 {"multi_modal_projector.", "model.multi_modal_projector."}},
                    .pass_through = {"model.vision_tower.", "model.multi_modal_projector."}};
  return family;
}

}  // namespace preftune::hf
