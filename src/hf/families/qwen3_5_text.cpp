// Qwen3.5 without its vision tower: gated delta nets between layers of gated attention.
#include "hf/qwen_parts.h"

namespace preftune::hf::families {

Family qwen3_5_text() {
  return as_qwen_text_model(
      {.language_model_class = "Qwen3_5ForCausalLM",
       .classifier_class = "Qwen3_5TextForSequenceClassification",
       .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25})",
       .describe = read_qwen_hybrid});
}

}  // namespace preftune::hf::families
