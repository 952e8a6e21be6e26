// Qwen3: Llama with an RMSNorm of each head of q and k.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_qwen3(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  for (spec::LayerSpec& layer : model.layers) layer.attention().qk_norm = spec::QkNorm::kEachHead;
  read_attention_bias(config, model);
  read_upper_windows(config, model);
  return model;
}

}  // namespace

Family qwen3() {
  return {
      .language_model_class = "Qwen3ForCausalLM",
      .classifier_class = "Qwen3ForSequenceClassification",
      .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28})",
      .describe = describe_qwen3};
}

}  // namespace preftune::hf::families
