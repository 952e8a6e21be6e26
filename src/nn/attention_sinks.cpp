#include "nn/attention_sinks.h"

namespace preftune::nn {

AttentionSinks::AttentionSinks(const LayerContext& context, const std::string& name, int heads, Range mine)
    : device_(context.device),
      sinks_(context.parameters.declare(params::with_decay(params::split_outputs({name, {heads}}, {mine})),
                                        context.tuning.linear_role())) {}

void AttentionSinks::forward(Range heads, const Tensor& out, const Tensor& log_sum_exp) const {
  device_.run(op::MergeSinks{out, log_sum_exp, sinks_.value.slice_cols(heads)});
}

void AttentionSinks::backward(Range heads, const Tensor& out, const Tensor& log_sum_exp,
                              const Tensor& out_gradient) const {
  if (sinks_.role != params::Role::kTrained) return;
  device_.run(op::SinkGradient{
      sinks_.gradient.slice_cols(heads), out_gradient, {out, log_sum_exp, sinks_.value.slice_cols(heads)}});
}

}  // namespace preftune::nn
