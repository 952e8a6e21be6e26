// Ministral 3's language model: Mistral with YaRN, and with queries that grow with the logarithm of their position.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_ministral3(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  const ConfigFields rope = config.nested(config.either("rope_scaling", "rope_parameters"));
  for (spec::LayerSpec& layer : model.layers) {
    spec::AttentionSpec& attention = layer.attention();
    attention.window = config.get_or_zero<int>("sliding_window");
    attention.rope.query_log_scale = rope.get_or_zero<double>("llama_4_scaling_beta");
    if (attention.rope.query_log_scale > 0)
      attention.rope.original_length = rope.get<double>("original_max_position_embeddings");
  }
  return model;
}

}  // namespace

Family ministral3() {
  return {.language_model_class = "Ministral3ForCausalLM",
          .classifier_class = "Ministral3ForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "pad_token_id": 11,
                        "max_position_embeddings": 262144, "rope_parameters": {"type": "yarn", "rope_theta": 1e6,
                        "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
                        "llama_4_scaling_beta": 0.1}})",
          .describe = describe_ministral3};
}

}  // namespace preftune::hf::families
