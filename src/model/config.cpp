#include "model/config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/error.h"
#include "model/families.h"

namespace preftune {
namespace {

using Json = nlohmann::json;

// Typed access to one JSON object. A null counts as absent.
class Fields {
 public:
  Fields(const Json& object, const std::string& origin) : object_(object), origin_(origin) {}

  bool has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }
  const Json& raw(const char* key) const { return object_[key]; }

  Fields nested(const char* key) const {
    static const Json empty = Json::object();
    if (has(key) && !object_[key].is_object()) refuse(key, "an object");
    return {has(key) ? object_[key] : empty, origin_};
  }

  // Numbers must be positive. With no fallback the key is required.
  template <class T>
  T get(const char* key, const std::optional<T>& fallback = std::nullopt) const {
    if (!has(key)) {
      if (fallback) return *fallback;
      throw InputError("{}: \"{}\" is missing. Restore the model's own config.json.", origin_, key);
    }
    const Json& value = object_[key];
    if constexpr (std::is_same_v<T, bool>) {
      if (!value.is_boolean()) refuse(key, "true or false");
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!value.is_string()) refuse(key, "a string");
    } else if constexpr (std::is_integral_v<T>) {
      if (!value.is_number_integer() || value <= 0 || value > std::numeric_limits<int32_t>::max()) {
        refuse(key, "a positive whole number");
      }
    } else if (!value.is_number() || value <= 0) {
      refuse(key, "a positive number");
    }
    return value.get<T>();
  }

  [[noreturn]] void refuse(const char* key, std::string_view wanted) const {
    throw InputError("{}: \"{}\" is {:.80}, but must be {}.", origin_, key, object_.value(key, Json()).dump(), wanted);
  }

 private:
  const Json& object_;
  const std::string& origin_;
};

ModelConfig family_defaults(const Fields& fields, const std::string& origin) {
  const auto type = fields.get<std::string>("model_type");
  std::string supported;
  for (const ModelConfig& family : model_families()) {
    if (family.family == type) return family;
    supported += (supported.empty() ? "" : ", ") + family.family;
  }
  throw InputError("{}: the architecture \"{}\" (model_type) is not supported. Use a model of one of these: {}.",
                   origin, type, supported);
}

void read_attention(const Fields& fields, ModelConfig& config) {
  AttentionSpec& spec = config.attention;
  spec.heads = fields.get<int>("num_attention_heads");
  spec.kv_heads = fields.get<int>("num_key_value_heads", spec.heads);
  if (spec.heads % spec.kv_heads != 0) fields.refuse("num_key_value_heads", "a divisor of num_attention_heads");
  spec.head_size = fields.get<int>("head_dim", static_cast<int>(config.hidden / spec.heads));
  if (spec.head_size == 0 || spec.head_size % 2 != 0) {
    fields.refuse("head_dim", "even (it defaults to hidden_size / num_attention_heads)");
  }
  spec.scale = 1 / std::sqrt(static_cast<float>(spec.head_size));
  spec.qkv_bias = spec.out_bias = fields.get<bool>("attention_bias", spec.qkv_bias);
}

void read_mlp(const Fields& fields, MlpSpec& spec) {
  spec.inner = fields.get<int64_t>("intermediate_size");
  spec.bias = fields.get<bool>("mlp_bias", spec.bias);
  if (!fields.has("hidden_act")) return;
  const auto name = fields.get<std::string>("hidden_act");
  if (name == "silu" || name == "swish") {
    spec.activation = op::Activation::kSilu;
  } else if (name == "gelu") {
    spec.activation = op::Activation::kGelu;
  } else if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    spec.activation = op::Activation::kGeluTanh;
  } else {
    fields.refuse("hidden_act", "silu, gelu, gelu_new, gelu_fast or gelu_pytorch_tanh");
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

void read_rotary(const Fields& fields, ModelConfig& config) {
  RotarySpec& spec = config.rotary;
  const Fields rope = fields.nested(fields.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  spec.width = config.attention.head_size;
  spec.theta = rope.get<double>("rope_theta", fields.get<double>("rope_theta", spec.theta));
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const auto type = rope.get<std::string>(type_key, "default");
  if (type == "default") return;
  if (type == "dynamic") {
    config.longest_text = fields.get<int64_t>("max_position_embeddings");
    return;
  }
  if (type != "linear" && type != "llama3" && type != "yarn") {
    rope.refuse(type_key, "default, linear, dynamic, llama3 or yarn");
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

DType declared_type(const Fields& fields) {
  const auto name = fields.get<std::string>("dtype", fields.get<std::string>("torch_dtype", "float32"));
  if (name == "bfloat16") return DType::kBf16;
  return name == "float16" ? DType::kFp16 : DType::kFp32;
}

}  // namespace

ModelConfig parse_model_config(const std::string& text, const std::string& origin) {
  const Json document = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw InputError("{}: is not a valid JSON object. Copy or download it again.", origin);
  const Fields fields(document, origin);

  ModelConfig config = family_defaults(fields, origin);
  if (fields.has("quantization_config")) {
    throw InputError("{}: the model is quantised (quantization_config). Use its 16-bit or 32-bit version.", origin);
  }
  config.vocabulary = fields.get<int64_t>("vocab_size");
  config.hidden = fields.get<int64_t>("hidden_size");
  config.layers = fields.get<int>("num_hidden_layers");
  config.norm_epsilon = fields.get<float>("rms_norm_eps", config.norm_epsilon);
  config.tied_head = fields.get<bool>("tie_word_embeddings", config.tied_head);
  config.initial_deviation = fields.get<float>("initializer_range", config.initial_deviation);
  config.declared_type = declared_type(fields);
  if (fields.has("pad_token_id")) {
    if (!fields.raw("pad_token_id").is_number_integer()) fields.refuse("pad_token_id", "a whole number");
    const auto token = fields.raw("pad_token_id").get<int64_t>();
    config.padding_token = static_cast<int32_t>(token < 0 ? token + config.vocabulary : token);  // As PyTorch counts.
  }
  read_attention(fields, config);
  read_mlp(fields, config.mlp);
  read_rotary(fields, config);
  return config;
}

}  // namespace preftune
