// The model families, as data: what each takes for granted, which keys of config.json it reads, and what it calls its
// tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "hf/architecture.h"
#include "model/config.h"

namespace preftune::model {

// Which layers have a sliding window, unless `layer_types` says.
enum class Windows : uint8_t {
  kNone,
  kAll,  // Whatever `layer_types` says.
  kAllUnlessListed,
  kEvenLayers,
  kUpperLayers,  // From `max_window_layers` on, if `use_sliding_window`.
};

struct Family {
  // What applies where config.json says nothing. Zero key-value heads, or a head size of zero, follow from the heads.
  ModelSpec defaults;
  const char* class_name = nullptr;  // In transformers, unless it is the model_type with a capital letter.
  // A key that is null is not read.
  const char* epsilon_key = "rms_norm_eps";
  const char* activation_key = "hidden_act";
  const char* attention_bias_key = "attention_bias";
  const char* mlp_bias_key = nullptr;
  const char* parallel_key = nullptr;
  const char* qk_norm_key = nullptr;
  double query_scalar = 0;              // If positive, scores are divided by the root of this and not of the head size.
  std::optional<double> rotated_share;  // Of a head. Unset: all of it, whatever config.json says.
  Windows windows = Windows::kNone;
  int window = 4096;
  bool pads_embedding = true;
};

std::span<const Family> model_families();

// Null if there is none.
const Family* family_of(std::string_view model_type);

// A type that is not in the table is taken to be like Llama, since an adapter can be merged into it all the same.
hf::FamilyOutline family_outline(std::string_view model_type);

}  // namespace preftune::model
