// SmolLM3: Llama in which every fourth layer has no RoPE.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_smollm3(const ConfigFields& config) {
  spec::ModelSpec model = family_of("llama")->describe(config);
  const std::vector<int64_t> has_rope = config.whole_numbers("no_rope_layers");  // The name says the opposite.
  if (config.has("no_rope_layers") && has_rope.size() < model.layers.size())
    config.refuse("no_rope_layers", "a list with an entry for each layer");
  const auto period = static_cast<size_t>(config.get<int>("no_rope_layer_interval"));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::AttentionSpec& attention = model.layers[i].attention();
    const bool rotates = has_rope.empty() ? (i + 1) % period != 0 : has_rope[i] != 0;
    if (!rotates) attention.rope = {};
    if (is_sliding(config, i, !rotates && config.get<bool>("use_sliding_window", false)))
      attention.window = config.get_or_zero<int>("sliding_window");
  }
  return model;
}

}  // namespace

Family smollm3() {
  return {.language_model_class = "SmolLM3ForCausalLM",
          .classifier_class = "SmolLM3ForSequenceClassification",
          .defaults = R"({"num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4,
                        "tie_word_embeddings": true, "pad_token_id": 128004})",
          .describe = describe_smollm3};
}

}  // namespace preftune::hf::families
