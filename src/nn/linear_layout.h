// What a rank holds of a linear layer and of its adapters, before any of it is declared. A dense layer declares one
// layout as it is, and a mixture stacks those of its experts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "nn/lora.h"

namespace preftune::nn {

struct LinearModule {
  std::string name;
  int64_t outputs = 0;
  std::vector<params::OutputShard> shares;  // This rank's outputs, in the order in which it wants them.
};

struct LinearOptions {
  bool bias = false;
  // For a router, where a rounding changes the chosen experts. Its weight is then never quantised either.
  bool fp32_output = false;
  // The rank holds all of the layer and computes all of its gradients, as it does for its own experts.
  bool unsplit = false;
  // A format in which the weight is published. It is held in that while it is frozen, whatever other layers are held
  // in.
  std::optional<WeightFormat> stored_format;
};

struct LinearLayout {
  params::Placement weight;
  WeightFormat format = WeightFormat::kFloat;
  std::optional<params::Placement> bias;
  LoraLayout lora;
};

// Megatron's column-parallel layer: whole inputs, and this rank's share of the outputs of one or more modules, side by
// side. Neighbours with the same name are parts of one stored module, which holds their outputs one after the other.
LinearLayout column_parallel(const LayerContext& context, std::vector<LinearModule> modules, int64_t inputs,
                             const LinearOptions& options);

// Megatron's row-parallel layer: this rank's share of the inputs, and its term of a sum over the tensor group.
LinearLayout row_parallel(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs,
                          Range share, const LinearOptions& options);

const params::Parameter& declare_weight(const LayerContext& context, params::Placement weight, WeightFormat format,
                                        params::Margin margin = {});

}  // namespace preftune::nn
