// y = x W^T + bias, with LoRA's update where a module is adapted, split over a tensor group. A layer split by outputs
// feeds one split by inputs, so that the pair needs one sum over the group in each direction.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "nn/lora.h"
#include "nn/sequence_parallel.h"

namespace preftune::nn {

class Linear {
 public:
  struct Module {
    std::string name;
    int64_t outputs = 0;
    std::vector<params::OutputShard> shares;  // This rank's outputs, in the order in which it wants them.
  };

  struct Options {
    bool bias = false;

    // A router's weight is never quantised and its output is fp32, since a rounding there changes the chosen experts.
    bool exact = false;
  };

  struct Saved {
    Tensor dropout_keys;  // int32 [1, tokens], or empty for no dropout. The caller keeps it alive.
    Buffer lora;
  };

  // Takes whole inputs, and gives this rank's share of the outputs of one or more modules, side by side.
  // Neighbours with the same name are parts of one stored module, which holds their outputs one after the other.
  Linear(const LayerContext& context, const std::vector<Module>& modules, int64_t inputs, const Options& options);

  // Takes this rank's share of the inputs, and gives its share of a sum, which the caller completes.
  Linear(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs, Range share,
         const Options& options);

  Buffer forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const;
  int64_t outputs() const { return weight_->placement.rows; }

  // The record of forward(), without its result.
  Saved saved_for(const Tensor& in, const Tensor& dropout_keys) const;

  // With `split`, the result is summed over the tensor group while the weight's gradient is computed.
  Buffer backward(const Saved& saved, const Tensor& in, const Tensor& out_gradient,
                  const SequenceParallel* split = nullptr) const;

 private:
  friend class GroupedLinear;

  params::Role weight_role(const std::vector<Module>& modules) const;

  LayerContext context_;
  Options options_;
  bool splits_inputs_;
  const params::Parameter* weight_ = nullptr;
  const params::Parameter* bias_ = nullptr;
  std::optional<Lora> lora_;
};

}  // namespace preftune::nn
