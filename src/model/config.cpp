#include "model/config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "hf/architecture.h"
#include "model/config_fields.h"
#include "model/families.h"

namespace preftune::model {
namespace {

using Json = nlohmann::json;
using Fields = ConfigFields;

const Family& find_family(const Fields& fields, const std::string& origin) {
  const auto type = fields.get<std::string>("model_type");
  if (const Family* family = family_of(type)) return *family;
  std::string supported;
  for (const Family& family : model_families()) supported += (supported.empty() ? "" : ", ") + family.defaults.family;
  throw InputError("{}: the architecture \"{}\" (model_type) is not supported. Use a model of one of these: {}.",
                   origin, type, supported);
}

void read_attention(const Fields& fields, const Family& family, ModelSpec& config) {
  nn::AttentionSpec& spec = config.attention;
  spec.heads = fields.get<int>("num_attention_heads");
  const bool fixed = !spec.fused_qkv.empty();
  spec.kv_heads = fixed ? 0 : fields.get_or_zero("num_key_value_heads", spec.kv_heads);
  if (spec.kv_heads == 0) spec.kv_heads = spec.heads;
  if (spec.heads % spec.kv_heads != 0) fields.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  spec.head_size = fixed ? 0 : fields.get<int>("head_dim", spec.head_size);
  if (spec.head_size == 0) spec.head_size = static_cast<int>(config.hidden / spec.heads);
  if (spec.head_size == 0 || spec.head_size % 2 != 0) {
    fields.refuse("head_dim", "even (it defaults to hidden_size / num_attention_heads)");
  }
  const double scalar =
      family.query_scalar > 0 ? fields.get<double>("query_pre_attn_scalar", family.query_scalar) : spec.head_size;
  spec.scale = static_cast<float>(1 / std::sqrt(scalar));
  if (spec.soft_cap > 0) spec.soft_cap = fields.get_or_zero("attn_logit_softcapping", spec.soft_cap);
  if (fields.has(family.attention_bias_key))
    spec.qkv_bias = spec.out_bias = fields.get<bool>(family.attention_bias_key);
  if (family.qk_norm_key != nullptr && !fields.get<bool>(family.qk_norm_key, false)) spec.q_norm = spec.k_norm = "";
  if (fields.get<bool>("use_bidirectional_attention", false)) fields.refuse("use_bidirectional_attention", "false");
}

std::vector<int> read_windows(const Fields& fields, const Family& family, int layers) {
  std::vector<int> windows(layers);
  const bool upper = family.windows == Windows::kUpperLayers;
  if (family.windows == Windows::kNone || (upper && !fields.get<bool>("use_sliding_window", false))) return windows;
  const int window = fields.get_or_zero("sliding_window", family.window);
  const bool listed = family.windows != Windows::kAll && fields.has("layer_types");
  if (listed && (!fields.raw("layer_types").is_array() || std::ssize(fields.raw("layer_types")) < layers)) {
    fields.refuse("layer_types", "a list with an entry for each layer");
  }
  const auto is_known = [](const Json& type) { return type == "sliding_attention" || type == "full_attention"; };
  if (listed && !std::ranges::all_of(fields.raw("layer_types"), is_known))
    fields.refuse("layer_types", "a list of sliding_attention and full_attention");
  const bool from_first = !upper || (fields.has("max_window_layers") && fields.raw("max_window_layers") == 0);
  const int first = from_first ? 0 : fields.get<int>("max_window_layers", 28);
  for (int layer = 0; layer < layers; ++layer) {
    const bool by_rule = layer >= first && (family.windows != Windows::kEvenLayers || layer % 2 == 0);
    if (listed ? fields.raw("layer_types")[layer] == "sliding_attention" : by_rule) windows[layer] = window;
  }
  return windows;
}

void read_experts(const Fields& fields, ModelSpec& config) {
  nn::ExpertsSpec& spec = config.experts;
  spec.count = fields.get<int>("num_local_experts", spec.count);
  spec.picks = fields.get<int>("num_experts_per_tok", spec.picks);
  if (spec.picks > spec.count) fields.refuse("num_experts_per_tok", "at most num_local_experts");
  if (fields.has("router_jitter_noise") && fields.raw("router_jitter_noise") != 0)
    fields.refuse("router_jitter_noise", "0");
  if (!fields.get<bool>("output_router_logits", false)) return;
  const bool zero = fields.has("router_aux_loss_coef") && fields.raw("router_aux_loss_coef") == 0;
  config.router_loss = zero ? 0 : fields.get<double>("router_aux_loss_coef", 0.001);
}

bool read_quantisation(const Fields& fields) {
  if (!fields.has("quantization_config")) return false;
  const Fields scheme = fields.nested("quantization_config");
  if (scheme.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes" ||
      !scheme.get<bool>(scheme.either("load_in_4bit", "_load_in_4bit"), false) ||
      scheme.get<std::string>("bnb_4bit_quant_type", "fp4") != "nf4") {
    fields.refuse(
        "quantization_config",
        "that of a model quantised by bitsandbytes to 4-bit nf4. Otherwise use its fp32, bf16 or fp16 version");
  }
  return true;
}

void read_mlp(const Fields& fields, const Family& family, nn::MlpSpec& spec) {
  spec.inner = fields.get<int64_t>("intermediate_size");
  spec.bias = fields.get<bool>(family.mlp_bias_key, spec.bias);
  if (!fields.has(family.activation_key)) return;
  const auto name = fields.get<std::string>(family.activation_key);
  if (name == "silu" || name == "swish") {
    spec.activation = op::Activation::kSilu;
  } else if (name == "gelu") {
    spec.activation = op::Activation::kGelu;
  } else if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    spec.activation = op::Activation::kGeluTanh;
  } else {
    fields.refuse(family.activation_key, "silu, gelu, gelu_new, gelu_fast or gelu_pytorch_tanh");
  }
}

void read_yarn(const Fields& fields, const Fields& rope, RotarySpec& spec) {
  for (const char* key : {"mscale", "mscale_all_dim"}) {
    if (rope.has(key)) rope.refuse(key, "absent: this variant of yarn is not supported");
  }
  if (!rope.get<bool>("truncate", true)) rope.refuse("truncate", "true");
  spec.original_length = rope.has("original_max_position_embeddings")
                             ? rope.get<double>("original_max_position_embeddings")
                             : fields.get<double>("max_position_embeddings");
  spec.beta_fast = rope.get<double>("beta_fast", 32);
  spec.beta_slow = rope.get<double>("beta_slow", 1);
  spec.amplitude = rope.get<double>("attention_factor", 1 + 0.1 * std::log(std::max(1.0, spec.factor)));
}

std::vector<double> read_pair_factors(const Fields& rope, const char* key, int pairs) {
  const auto is_positive = [](const Json& factor) { return factor.is_number() && factor > 0; };
  if (!rope.has(key) || !rope.raw(key).is_array() || std::ssize(rope.raw(key)) != pairs ||
      !std::ranges::all_of(rope.raw(key), is_positive)) {
    rope.refuse(key, fmt::format("a list of {} positive numbers, one for each rotated pair", pairs));
  }
  return rope.raw(key).get<std::vector<double>>();
}

// transformers turns to long_factor for a whole batch once any of its rows exceeds the original length.
void read_longrope(const Fields& fields, const Fields& rope, ModelSpec& config) {
  RotarySpec& spec = config.rotary;
  spec.scaling = RotarySpec::Scaling::kLongRope;
  spec.pair_factors = read_pair_factors(rope, "short_factor", spec.width / 2);
  const auto longest = fields.get<int64_t>("max_position_embeddings");
  constexpr const char* kOriginal = "original_max_position_embeddings";
  // A family that has a default for the outer key never reads the inner one.
  const auto original = fields.get<int64_t>(
      kOriginal, spec.original_length > 0 ? std::llround(spec.original_length) : rope.get<int64_t>(kOriginal, longest));
  if (original == 1) fields.refuse(kOriginal, "above 1");
  if (read_pair_factors(rope, "long_factor", spec.width / 2) != spec.pair_factors) config.longest_text = original;
  spec.original_length = static_cast<double>(original);
  const double stretch = std::max(1.0, rope.get<double>("factor", static_cast<double>(longest) / spec.original_length));
  spec.amplitude =
      rope.get<double>("attention_factor", std::sqrt(1 + std::log(stretch) / std::log(spec.original_length)));
}

void read_rotary(const Fields& fields, const Family& family, ModelSpec& config) {
  RotarySpec& spec = config.rotary;
  const Fields rope = fields.nested(fields.either("rope_scaling", "rope_parameters"));
  const char* share_key = fields.either("rotary_pct", "partial_rotary_factor");
  const double share = family.rotated_share ? rope.get<double>("partial_rotary_factor",
                                                               fields.get<double>(share_key, family.rotated_share))
                                            : 1;
  spec.width = static_cast<int>(config.attention.head_size * share);
  if (share > 1 || spec.width == 0 || spec.width % 2 != 0)
    fields.refuse(share_key, "a share of a head that is an even number of values");
  spec.theta =
      rope.get<double>("rope_theta", fields.get<double>(fields.either("rotary_emb_base", "rope_theta"), spec.theta));
  const char* type_key = rope.either("rope_type", "type");
  const auto type = rope.get<std::string>(type_key, "default");
  if (type == "default") return;
  if (type == "dynamic") {
    config.longest_text = fields.get<int64_t>("max_position_embeddings");
    return;
  }
  // Its first releases called it su, and then yarn.
  if (type == "longrope" || type == "su" || (type == "yarn" && rope.has("long_factor"))) {
    read_longrope(fields, rope, config);
    return;
  }
  if (type != "linear" && type != "llama3" && type != "yarn") {
    rope.refuse(type_key, "default, linear, dynamic, llama3, yarn or longrope");
  }
  spec.factor = rope.get<double>("factor");
  if (type == "linear") {
    spec.scaling = RotarySpec::Scaling::kLinear;
  } else if (type == "yarn") {
    spec.scaling = RotarySpec::Scaling::kYarn;
    read_yarn(fields, rope, spec);
  } else {
    spec.scaling = RotarySpec::Scaling::kLlama3;
    spec.original_length = rope.get<double>("original_max_position_embeddings");
    spec.low_frequency_factor = rope.get<double>("low_freq_factor");
    spec.high_frequency_factor = rope.get<double>("high_freq_factor");
  }
}

bool is_classifier(const Fields& fields) {
  return fields.has("architectures") && std::ranges::any_of(fields.raw("architectures"), [](const Json& name) {
           return name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification");
         });
}

void read_score_head(const Fields& fields, const std::string& origin, ModelSpec& config) {
  if (fields.get<std::string>("model_type") == hf::kOpenAssistantType) {
    if (fields.get<std::string>("pooling", "last") != "last") fields.refuse("pooling", "last");
    config.scalar_head = hf::kOpenAssistantHead;
    config.scalar_head_bias = true;
  } else if (is_classifier(fields)) {
    // transformers leaves its default, of two labels, out of the file.
    const int labels =
        fields.get<int>("num_labels", fields.has("id2label") ? static_cast<int>(fields.raw("id2label").size()) : 2);
    if (labels != 1) {
      throw InputError("{}: describes a classifier with {} labels (id2label). Give a reward model, which has one.",
                       origin, labels);
    }
    config.scalar_head = hf::kScoreHead;
  }
  config.has_token_head = config.scalar_head.empty();
}

DType declared_type(const Fields& fields) {
  const auto name = fields.get<std::string>("dtype", fields.get<std::string>("torch_dtype", "float32"));
  if (name == "bfloat16") return DType::kBf16;
  return name == "float16" ? DType::kFp16 : DType::kFp32;
}

}  // namespace

std::vector<std::string> ModelSpec::linear_modules() const {
  std::vector<std::string> modules;
  for (int layer = 0; layer < layers; ++layer) {
    const auto add = [&](const std::string& prefix, std::initializer_list<std::string> ends) {
      for (const std::string& end : ends) {
        const std::string name = block_prefix(layer) + prefix + end;
        if (!end.empty() && (modules.empty() || modules.back() != name)) modules.push_back(name);
      }
    };
    if (attention.fused_qkv.empty()) add("", {attention.q, attention.k, attention.v});
    add("", {attention.fused_qkv, attention.out});
    if (experts.count == 0) add("", {mlp.gate, mlp.up, mlp.down});
    for (int e = 0; e < experts.count; ++e) add(fmt::format("{}{}.", experts.prefix, e), {mlp.gate, mlp.up, mlp.down});
  }
  return modules;
}

ModelSpec parse_model_config(const std::string& text, const std::string& origin) {
  const Json document = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw InputError("{}: is not a valid JSON object. Copy or download it again.", origin);
  const Fields fields(document, origin);

  const Family& family = find_family(fields, origin);
  ModelSpec config = family.defaults;
  if (fields.has("transformers_weights") && fields.raw("transformers_weights") != "model.safetensors" &&
      fields.raw("transformers_weights") != "model.safetensors.index.json") {
    fields.refuse("transformers_weights", "absent, with the weights under their usual name, model.safetensors");
  }
  config.quantised = read_quantisation(fields);
  config.vocabulary = fields.get<int64_t>("vocab_size");
  config.hidden = fields.get<int64_t>("hidden_size");
  config.layers = fields.get<int>("num_hidden_layers");
  config.norm.epsilon = fields.get<float>(family.epsilon_key, config.norm.epsilon);
  config.parallel_block = fields.get<bool>(family.parallel_key, config.parallel_block);
  if (config.head.soft_cap > 0)
    config.head.soft_cap = fields.get_or_zero("final_logit_softcapping", config.head.soft_cap);
  for (const char* key : {"attention_dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop"}) {
    if (fields.has(key) && fields.raw(key) != 0) config.dropout_key = key;
  }
  config.tied_head = fields.get<bool>("tie_word_embeddings", config.tied_head);
  config.initial_deviation = fields.get<float>("initializer_range", config.initial_deviation);
  config.declared_type = declared_type(fields);
  if (document.contains("pad_token_id")) config.padding_token.reset();
  if (family.pads_embedding && fields.has("pad_token_id")) {
    if (!fields.raw("pad_token_id").is_number_integer()) fields.refuse("pad_token_id", "a whole number");
    const auto token = fields.raw("pad_token_id").get<int64_t>();
    config.padding_token = static_cast<int32_t>(token < 0 ? token + config.vocabulary : token);  // As PyTorch counts.
  }
  read_score_head(fields, origin, config);
  read_attention(fields, family, config);
  config.windows = read_windows(fields, family, config.layers);
  read_mlp(fields, family, config.mlp);
  if (config.experts.count > 0) read_experts(fields, config);
  read_rotary(fields, family, config);
  return config;
}

}  // namespace preftune::model
