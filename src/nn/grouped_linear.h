// The same linear layer of all the experts in a mixture, each on its own slots. Their weights are one stacked
// parameter, and so is each of LoRA's factors, so the launches do not depend on the number of experts. Only where
// experts differ, as when an adapter covers some of them, does each run of like neighbours have a stack of its own.
#pragma once

#include <vector>

#include "backend/expert_operations.h"
#include "nn/linear_layout.h"

namespace preftune::nn {

class GroupedLinear {
 public:
  // Where the rows of one pass belong.
  struct Slots {
    op::Routing routing;
    Tensor dropout_keys;  // int32 [1, tokens], or empty for no dropout.
  };

  // Lora::project() of each run of adapted experts.
  using Saved = std::vector<Buffer>;

  // `experts` has the layout of every expert. This rank holds those of `held`. Where the ranks' outputs are terms of a
  // sum, only one of them adds the biases.
  GroupedLinear(const LayerContext& context, std::vector<LinearLayout> experts, Range held, bool adds_bias);

  // Inputs, outputs and their gradients are [slots, ...]. The rows of experts that this rank does not hold are neither
  // read nor written.
  void forward(const Tensor& out, const Slots& slots, const Tensor& in, Saved& saved) const;
  void backward(const Tensor& in_gradient, const Slots& slots, const Saved& saved, const Tensor& in,
                const Tensor& out_gradient) const;

  int64_t outputs() const { return outputs_; }

 private:
  // Only runs of which this rank holds some experts are listed, with those experts.
  struct WeightRun {
    Range experts;
    const params::Parameter* weight;
  };
  struct LoraRun {
    Range experts;
    Lora lora;
  };

  // [experts held, outputs], of the biases' value or gradient.
  Tensor by_expert(const Tensor& biases) const { return biases.reshaped(held_.size(), outputs_); }

  Device& device_;
  int64_t outputs_;
  Range held_;
  bool adds_bias_;
  const params::Parameter* biases_ = nullptr;
  std::vector<WeightRun> weights_;
  std::vector<LoraRun> adapters_;
};

}  // namespace preftune::nn
