// Adds the previous branch to the residual stream, and normalises the sum for the next one.
#pragma once

#include <string>

#include "layers/context.h"

namespace preftune {

class Norm {
 public:
  struct Record {
    Buffer out;  // [tokens, hidden]
    Buffer sum;  // fp32 [tokens, hidden]: the residual stream from here on
    Buffer inverse_scale;
  };

  Norm(const LayerContext& context, const std::string& name, int64_t hidden, float epsilon);

  const Parameter& weight() const { return weight_; }

  // `branch` is empty before the first block.
  Record forward(const Tensor& residual, const Tensor& branch) const;

  // `gradient` comes in as that of `out`, and leaves as that of `branch`. `residual_gradient` is added to.
  void backward(const Record& record, const Tensor& gradient, const Tensor& residual_gradient) const;

 private:
  Device& device_;
  const Parameter& weight_;
  float epsilon_;
};

}  // namespace preftune
