// Mistral: Llama with a sliding window. With layer_types, transformers loads it as Ministral, where only some layers
// have one.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_mistral(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    if (is_sliding(config, i, true)) model.layers[i].attention().window = config.get_or_zero<int>("sliding_window");
  }
  return model;
}

}  // namespace

Family mistral() {
  return {.language_model_class = "MistralForCausalLM",
          .classifier_class = "MistralForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096})",
          .describe = describe_mistral};
}

}  // namespace preftune::hf::families
