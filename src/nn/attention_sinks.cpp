#include "nn/attention_sinks.h"

#include <utility>

namespace preftune::nn {

AttentionSinks::AttentionSinks(const LayerContext& context, const std::string& name, int heads, Range mine)
    : device_(context.device) {
  params::Placement placement = params::split_outputs({name, {heads}}, {mine});
  placement.decays = true;  // transformers spares only biases and norms.
  sinks_ = &context.parameters.declare(std::move(placement), context.tuning.linear_role());
}

Buffer AttentionSinks::in_fp32() const {
  Buffer sinks = device_.empty(DType::kFp32, 1, sinks_->value.cols);
  device_.run(op::Copy{sinks, sinks_->value});
  return sinks;
}

void AttentionSinks::forward(const Tensor& out, const Tensor& log_sum_exp) const {
  const Buffer sinks = in_fp32();
  device_.run(op::MergeSinks{out, log_sum_exp, sinks});
}

void AttentionSinks::backward(const Tensor& out, const Tensor& log_sum_exp, const Tensor& out_gradient) const {
  if (sinks_->role != params::Role::kTrained) return;
  const Buffer sinks = in_fp32();
  device_.run(op::SinkGradient{sinks_->gradient, out_gradient, {out, log_sum_exp, sinks}});
}

}  // namespace preftune::nn
