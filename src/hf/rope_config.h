// RoPE's keys of config.json, as transformers 4 and 5 spell them.
#pragma once

#include "hf/config_fields.h"
#include "spec/layer_spec.h"

namespace preftune::hf {

// From rope_parameters, or from rope_theta and rope_scaling. With `partial`, only a share of a head may be rotated.
spec::RopeSpec read_rope(const ConfigFields& config, int head_size, bool partial = false);

// For a family whose rope_parameters have an entry for each type of layer. In the older spelling, rope_theta and
// rope_scaling are those of the layers with full attention, and the sliding ones have `sliding_theta`.
spec::RopeSpec read_rope_of_layer(const ConfigFields& config, int head_size, bool sliding, double sliding_theta);

// Where rope_parameters must have an entry for each kind of layer. Such an entry may also be of the type proportional.
spec::RopeSpec read_rope_of_layer_type(const ConfigFields& config, int head_size, const char* layer_type);

}  // namespace preftune::hf
