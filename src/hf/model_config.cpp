#include "hf/model_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "hf/model_json.h"

namespace preftune::hf {
namespace {

constexpr const char* kTiedKey = "tie_word_embeddings";

const Family& find_family(const ConfigFields& fields) {
  const auto type = fields.get<std::string>("model_type");
  if (const Family* family = family_of(type)) return *family;
  throw InputError("{}: the architecture \"{}\" (model_type) is not supported. Use a model of one of these: {}.",
                   fields.origin(), type, fmt::join(model_families() | std::views::keys, ", "));
}

bool says_mxfp4(const ConfigFields& fields) {
  return fields.nested("quantization_config").get<std::string>("quant_method", "") == "mxfp4";
}

void hold_experts_in_mxfp4(const ConfigFields& fields, spec::ModelSpec& model) {
  const auto refuse = [&] {
    fields.nested("quantization_config")
        .refuse("quant_method",
                "bitsandbytes or fp8, since mxfp4 is for experts whose sizes are multiples of 32. Use the model's "
                "version that is not quantized");
  };
  if (!model.has_experts()) refuse();
  for (spec::LayerSpec& layer : model.layers) {
    auto* moe = std::get_if<spec::MoeSpec>(&layer.ffn);
    if (moe == nullptr) continue;
    if (model.hidden % kMxfp4Block != 0 || moe->expert.inner % kMxfp4Block != 0) refuse();
    moe->stored_format = WeightFormat::kMxfp4;
  }
}

// Whether it is bitsandbytes' NF4. read_model_files() has already taken out a quantization_config of FP8.
bool read_quantisation(const ConfigFields& fields) {
  if (!fields.has("quantization_config") || says_mxfp4(fields)) return false;
  const ConfigFields scheme = fields.nested("quantization_config");
  if (scheme.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes")
    scheme.refuse("quant_method", "bitsandbytes, fp8 or mxfp4. Use the model's version that is not quantized");
  if (!scheme.get<bool>(scheme.either("load_in_4bit", "_load_in_4bit"), false) ||
      scheme.get<std::string>("bnb_4bit_quant_type", "fp4") != "nf4") {
    fields.refuse(
        "quantization_config",
        "that of a model quantized by bitsandbytes to 4-bit nf4. Otherwise use its fp32, bf16 or fp16 version");
  }
  return true;
}

bool is_classifier(const ConfigFields& fields) {
  return fields.has("architectures") &&
         std::ranges::any_of(fields.raw("architectures"), [](const nlohmann::json& name) {
           return name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification");
         });
}

void read_score_head(const ConfigFields& fields, spec::ModelSpec& config) {
  if (fields.get<std::string>("model_type") == kOpenAssistantType) {
    if (fields.get<std::string>("pooling", "last") != "last") fields.refuse("pooling", "last");
    config.scalar_head = kOpenAssistantHead;
    config.scalar_head_bias = true;
  } else if (is_classifier(fields)) {
    // transformers leaves its default, of two labels, out of the file.
    const int labels =
        fields.get<int>("num_labels", fields.has("id2label") ? static_cast<int>(fields.raw("id2label").size()) : 2);
    if (labels != 1) {
      throw InputError("{}: describes a classifier with {} labels (id2label). Give a reward model, which has one.",
                       fields.origin(), labels);
    }
    config.scalar_head = spec::kScoreHead;
  }
  config.has_token_head = config.scalar_head.empty();
}

DType declared_type(const ConfigFields& fields) {
  const auto name = fields.get<std::string>("dtype", fields.get<std::string>("torch_dtype", "float32"));
  if (name == "bfloat16") return DType::kBf16;
  return name == "float16" ? DType::kFp16 : DType::kFp32;
}

}  // namespace

spec::ModelSpec parse_model_config(const std::string& text, const std::string& origin) {
  const nlohmann::json document = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw InputError("{}: is not a valid JSON object. Copy or download it again.", origin);
  const ConfigFields fields(document, document, origin);
  const Family& family = find_family(fields);
  if (fields.has("transformers_weights") && fields.raw("transformers_weights") != "model.safetensors" &&
      fields.raw("transformers_weights") != "model.safetensors.index.json") {
    fields.refuse("transformers_weights", "absent, with the weights under their usual name, model.safetensors");
  }
  const bool quantised = read_quantisation(fields);

  const nlohmann::json defaults = nlohmann::json::parse(family.defaults);
  spec::ModelSpec model = family.describe(fields.with_defaults(defaults));
  model.family = fields.get<std::string>("model_type");
  if (model.family == kOpenAssistantType) model.family = "gpt_neox";
  model.names = family.names;
  model.quantised = quantised;
  if (says_mxfp4(fields)) hold_experts_in_mxfp4(fields, model);
  model.declared_type = declared_type(fields);
  read_score_head(fields, model);
  for (const spec::AttentionSpec& attention : model.attentions()) {
    if (const std::optional<int64_t> longest = attention.rope.longest_text)
      model.longest_text = std::min(*longest, model.longest_text.value_or(*longest));
  }
  return model;
}

Family family_in(const ModelFiles& files) {
  Family family = family_or_llama(model_type_in(json_of(files, kConfigFile)));
  if (family.ignored_tensors == nullptr) return family;
  for (std::string& start : family.ignored_tensors(parse_model_config(files.at(kConfigFile), kConfigFile)))
    family.weights.pass_through.push_back(std::move(start));
  return family;
}

WeightMap weight_map_in(const ModelFiles& files) {
  return files.contains(kConfigFile) ? family_in(files).weights : WeightMap{};
}

bool ties_head(const ModelFiles& files) {
  nlohmann::ordered_json config = json_of(files, kConfigFile);
  const nlohmann::ordered_json& text = text_config_in(config);
  const auto defaults_of = [](const nlohmann::ordered_json& part) {
    return nlohmann::ordered_json::parse(family_or_llama(model_type_in(part)).defaults);
  };
  for (const nlohmann::ordered_json& place : {config, defaults_of(config), text, defaults_of(text)}) {
    if (place.contains(kTiedKey) && !place[kTiedKey].is_null()) return place[kTiedKey] == true;
  }
  return false;
}

bool is_stored_in_nf4(const std::string& config) {
  const nlohmann::json document = nlohmann::json::parse(config, nullptr, /*allow_exceptions=*/false);
  if (!document.contains("quantization_config")) return false;
  const nlohmann::json& scheme = document["quantization_config"];
  return !scheme.contains("quant_method") || scheme["quant_method"] == "bitsandbytes";
}

void describe_as_not_quantised(ModelFiles& files) {
  nlohmann::ordered_json config = json_of(files, kConfigFile);
  config.erase("quantization_config");
  store_json(files, kConfigFile, config);
}

void describe_as_reward_model(ModelFiles& files) {
  using Json = nlohmann::ordered_json;
  Json config = json_of(files, kConfigFile);
  if (model_type_in(config) == kOpenAssistantType) return;
  config["architectures"] = Json::array({family_in(files).classifier_class});
  config.erase("num_labels");
  if (config.value("id2label", Json()).size() != 1 || config.value("label2id", Json()).size() != 1) {
    config["id2label"] = {{"0", "LABEL_0"}};
    config["label2id"] = {{"LABEL_0", 0}};
  }
  store_json(files, kConfigFile, config);
}

void describe_as_language_model(ModelFiles& files) {
  nlohmann::ordered_json config = json_of(files, kConfigFile);
  config["architectures"] = nlohmann::ordered_json::array({family_in(files).language_model_class});
  store_json(files, kConfigFile, config);
}

void set_vocabulary_size(ModelFiles& files, int64_t size) {
  nlohmann::ordered_json config = json_of(files, kConfigFile);
  nlohmann::ordered_json& text = text_config_in(config);
  text["vocab_size"] = size;
  // The table of per-layer embeddings grows with the vocabulary.
  constexpr const char* kPerLayer = "vocab_size_per_layer_input";
  const auto defaults = nlohmann::ordered_json::parse(family_or_llama(model_type_in(text)).defaults);
  if (defaults.contains(kPerLayer) && text.value(kPerLayer, defaults[kPerLayer]) < size) text[kPerLayer] = size;
  store_json(files, kConfigFile, config);
}

void untie_head(ModelFiles& files) {
  nlohmann::ordered_json config = json_of(files, kConfigFile);
  config[kTiedKey] = false;
  text_config_in(config)[kTiedKey] = false;
  store_json(files, kConfigFile, config);
}

}  // namespace preftune::hf
