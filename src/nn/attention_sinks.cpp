#include "nn/attention_sinks.h"

namespace preftune::nn {

AttentionSinks::AttentionSinks(const LayerContext& context, const std::string& name, int heads, Range mine)
    : device_(context.device),
      sinks_(context.parameters.declare(params::with_decay(params::split_outputs({name, {heads}}, {mine})),
                                        context.tuning.linear_role())) {}

void AttentionSinks::forward(const Tensor& out, const Tensor& log_sum_exp) const {
  device_.run(op::MergeSinks{out, log_sum_exp, sinks_.value});
}

void AttentionSinks::backward(const Tensor& out, const Tensor& log_sum_exp, const Tensor& out_gradient) const {
  if (sinks_.role == params::Role::kTrained)
    device_.run(op::SinkGradient{sinks_.gradient, out_gradient, {out, log_sum_exp, sinks_.value}});
}

}  // namespace preftune::nn
