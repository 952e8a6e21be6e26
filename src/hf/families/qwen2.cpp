// Qwen2 and Qwen2.5: Llama with biases on q, k and v.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen2(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  for (spec::LayerSpec& layer : model.layers) layer.attention().qkv_bias = true;
  read_upper_windows(config, model);
  return model;
}

}  // namespace

Family qwen2() {
  return {.language_model_class = "Qwen2ForCausalLM",
          .classifier_class = "Qwen2ForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28})",
          .describe = describe_qwen2};
}

}  // namespace preftune::hf::families
