// y = x W^T + bias, split over a tensor group. A layer split by outputs feeds one split by inputs, so that the pair
// needs one sum over the group in each direction.
#pragma once

#include <string>
#include <vector>

#include "layers/context.h"

namespace preftune {

// Takes whole inputs, and gives this rank's share of the outputs of one or more modules, side by side.
class OutputSplitLinear {
 public:
  struct Module {
    std::string name;
    int64_t outputs = 0;
    Share share;
  };

  OutputSplitLinear(const LayerContext& context, const std::vector<Module>& modules, int64_t inputs, bool bias);

  Buffer forward(const Tensor& in) const;                               // [tokens, inputs] -> [tokens, shares]
  Buffer backward(const Tensor& in, const Tensor& out_gradient) const;  // -> [tokens, inputs]

 private:
  LayerContext context_;
  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;
};

// Takes this rank's share of the inputs, and gives whole outputs.
class InputSplitLinear {
 public:
  InputSplitLinear(const LayerContext& context, const std::string& name, int64_t outputs, int64_t inputs, Range share,
                   bool bias);

  Buffer forward(const Tensor& in) const;                               // [tokens, share] -> [tokens, outputs]
  Buffer backward(const Tensor& in, const Tensor& out_gradient) const;  // -> [tokens, share]

 private:
  LayerContext context_;
  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;
};

}  // namespace preftune
