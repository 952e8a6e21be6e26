// Llama 1 to 3, and the many models that use its architecture.
#include "hf/llama_parts.h"

namespace preftune::hf::families {
namespace {

spec::ModelSpec describe_llama(const ConfigFields& config) {
  spec::ModelSpec model = read_llama(config);
  read_attention_bias(config, model);
  read_mlp_bias(config, model);
  return model;
}

}  // namespace

Family llama() {
  return {.language_model_class = "LlamaForCausalLM",
          .classifier_class = "LlamaForSequenceClassification",
          .describe = describe_llama};
}

}  // namespace preftune::hf::families
