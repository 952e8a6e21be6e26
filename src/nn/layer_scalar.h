// The stored factor by which a layer multiplies the residual stream at its end.
#pragma once

#include <string>

#include "nn/context.h"
#include "spec/layer_spec.h"

namespace preftune::nn {

class LayerScalar {
 public:
  // It takes the role of the layer's matrices, so that checkpoints and the tuned model hold it whenever they hold
  // those. Nothing adds to its gradient, and a vector has no weight decay, so an update leaves it as it is.
  LayerScalar(const LayerContext& context, const std::string& block)
      : device_(context.device),
        factor_(
            context.parameters.declare(context.replicated({block + spec::kLayerScalar, {1}}, params::Gradient::kWhole),
                                       context.tuning.linear_role())) {}

  // Both are dense, and `out` may be `in`. It is its own backward pass.
  void scale(const Tensor& out, const Tensor& in) const {
    device_.run(op::Scale{.out = out.flat(), .in = in.flat(), .row_scales = factor_.value});
  }

 private:
  Device& device_;
  const params::Parameter& factor_;
};

}  // namespace preftune::nn
