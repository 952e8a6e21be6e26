// The keys of config.json that only Gemma 4 has.
#pragma once

#include <string>
#include <vector>

#include "hf/config_fields.h"
#include "spec/model_spec.h"

namespace preftune::hf {

// Each layer's window, RoPE, head size and key-value heads, and whether its values are its keys. The sizes are in
// per_layer_config, or else in global_head_dim and num_global_key_value_heads, as the first models were published.
void read_attention_by_layer(const ConfigFields& config, spec::ModelSpec& model);

// After that: num_kv_shared_layers, and use_double_wide_mlp for those layers.
void read_kv_sharing(const ConfigFields& config, spec::ModelSpec& model);

// hidden_size_per_layer_input and vocab_size_per_layer_input.
void read_per_layer_embedding(const ConfigFields& config, spec::ModelSpec& model);

// The modules of k and v in the layers that reuse another's. Some files hold them, and transformers ignores them.
std::vector<std::string> unused_kv_modules(const spec::ModelSpec& model);

}  // namespace preftune::hf
