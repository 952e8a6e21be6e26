// OLMo 2: norms after each sublayer and none before it, and one RMSNorm over all heads of q, and of k.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_olmo2(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  read_attention_bias(config, model);
  for (spec::LayerSpec& layer : model.layers) {
    layer.attention().qk_norm = spec::QkNorm::kAllHeads;
    layer.mixer_norms = {.post = "post_attention_layernorm"};
    layer.ffn_norms = {.post = "post_feedforward_layernorm"};
  }
  return model;
}

}  // namespace

Family olmo2() {
  return {.language_model_class = "Olmo2ForCausalLM",
          .classifier_class = "Olmo2ForSequenceClassification",
          .defaults = R"({"rms_norm_eps": 1e-5, "pad_token_id": 1})",
          .describe = describe_olmo2};
}

}  // namespace preftune::hf::families
