// OLMo 3: OLMo 2 with a window in three layers of four. Only the others scale their RoPE.
#include "hf/llama_parts.h"
#include "hf/rope_config.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_olmo3(const ConfigFields& config) {
  spec::ModelSpec model = family_of("olmo2")->describe(config);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    spec::AttentionSpec& attention = model.layers[i].attention();
    const bool sliding = is_sliding(config, i, (i + 1) % 4 != 0);
    if (sliding) attention.window = config.get_or_zero<int>("sliding_window");
    // transformers gives the sliding layers this base whatever rope_theta says.
    attention.rope = read_rope_of_layer(config, attention.head_size, sliding, 5e5);
  }
  return model;
}

}  // namespace

Family olmo3() {
  return {.language_model_class = "Olmo3ForCausalLM",
          .classifier_class = "Olmo3ForSequenceClassification",
          .defaults = R"({"rms_norm_eps": 1e-5, "pad_token_id": 1, "rope_theta": 5e5, "sliding_window": 4096})",
          .describe = describe_olmo3};
}

}  // namespace preftune::hf::families
