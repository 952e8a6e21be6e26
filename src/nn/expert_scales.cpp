// A factor is a matrix [1, 1], so both passes are grouped matmuls, and the host need not know where the tokens go.
#include "nn/expert_scales.h"

namespace preftune::nn {
namespace {

Tensor as_column(const Tensor& row) { return row.reshaped(row.cols, 1); }
op::Stack as_stack(const Tensor& factors) { return op::Stack::of(as_column(factors), factors.cols); }
op::Groups all_experts(const Routing& routing) { return {routing.offsets, {0, routing.probabilities.cols}}; }

}  // namespace

ExpertScales::ExpertScales(const LayerContext& context, const std::string& tensor, int64_t experts)
    : device_(context.device),
      scales_(context.parameters.declare(
          params::with_decay(context.replicated({tensor, {experts}}, params::Gradient::kWhole)),
          context.tuning.linear_role())) {}

Buffer ExpertScales::times(const Routing& routing, const Tensor& values) const {
  Buffer out = device_.empty(DType::kFp32, 1, values.cols);
  device_.run(op::GroupedMatmul{as_column(out), as_column(values), as_stack(scales_.value), all_experts(routing)});
  return out;
}

Buffer ExpertScales::backward(const Routing& routing, const Tensor& gradient) const {
  if (!scales_.gradient.empty()) {
    device_.run(op::GroupedGradient{as_stack(scales_.gradient), as_column(gradient), as_column(routing.weights),
                                    all_experts(routing)});
  }
  return times(routing, gradient);
}

}  // namespace preftune::nn
