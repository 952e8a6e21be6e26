// A replicated vector to which weight decay applies, since transformers spares only what it takes for a bias or a norm.
#pragma once

#include <string>
#include <utility>

#include "nn/context.h"

namespace preftune::nn {

class DecayedVector {
 public:
  DecayedVector(const LayerContext& context, const std::string& tensor, int64_t size, params::Gradient gradient)
      : device_(context.device),
        parameter_(context.parameters.declare(decayed(context.replicated({tensor, {size}}, gradient)),
                                              context.tuning.linear_role())) {}

  // fp32 [1, size]. It is kept in the matrices' type.
  Buffer value() const {
    Buffer wide = device_.empty(DType::kFp32, 1, parameter_.value.cols);
    device_.run(op::Copy{wide, parameter_.value});
    return wide;
  }
  const Tensor& gradient() const { return parameter_.gradient; }  // Empty unless it is trained.

 private:
  static params::Placement decayed(params::Placement placement) {
    placement.decays = true;
    return placement;
  }

  Device& device_;
  const params::Parameter& parameter_;
};

}  // namespace preftune::nn
