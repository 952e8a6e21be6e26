// Granite: Llama with a constant factor each on the embeddings, the attention scores, the branches and the logits.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_granite(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  read_attention_bias(config, model);
  read_mlp_bias(config, model);
  model.embedding_scale = config.get<float>("embedding_multiplier");
  model.head.scale = 1 / config.get<float>("logits_scaling");
  for (spec::LayerSpec& layer : model.layers) {
    layer.attention().scale = config.get<float>("attention_multiplier");  // In place of 1 / sqrt(head_size).
    layer.residual_scale = config.get<float>("residual_multiplier");
  }
  return model;
}

}  // namespace

Family granite() {
  return {.language_model_class = "GraniteForCausalLM",
          .classifier_class = "GraniteForSequenceClassification",  // transformers has no such class.
          .defaults = R"({"embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
                          "logits_scaling": 1.0})",
          .describe = describe_granite};
}

}  // namespace preftune::hf::families
