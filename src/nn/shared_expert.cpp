#include "nn/shared_expert.h"

namespace preftune::nn {
namespace {

// Every rank holds the gate's one output, and computes the share of its gradient that comes through its own features.
Linear::Module gate_module(const LayerContext& context, const std::string& name) {
  return {name,
          1,
          {{.held = {0, 1}, .borrowed = context.tensor.rank() > 0 ? 1 : 0, .overlapping = context.tensor.size() > 1}}};
}

}  // namespace

SharedExpert::SharedExpert(const LayerContext& context, const std::string& block, int64_t hidden,
                           const spec::SharedExpertSpec& spec)
    : device_(context.device),
      share_(context.my_shard_of(spec.mlp.inner)),
      activation_(context.device, spec.mlp, share_),
      gate_up_(context, gate_up_modules(block, spec.mlp, share_), hidden, {}),
      down_(context, block + spec.mlp.down, hidden, spec.mlp.inner, share_, {}),
      gate_(context, {gate_module(context, block + spec.gate)}, hidden, {}) {}

Buffer SharedExpert::weights_of(const Saved& saved) const {
  Buffer weights = device_.empty(DType::kFp32, 1, saved.logits.cols);
  device_.run(op::ActivationForward{.out = weights, .gate = saved.logits, .activation = op::Activation::kSigmoid});
  return weights;
}

// The weights multiply the inner features, which are fewer than the outputs.
void SharedExpert::forward(const Tensor& out, const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  saved.logits = device_.empty(DType::kFp32, 1, in.rows);
  device_.run(op::Copy{saved.logits, gate_.forward(in, dropout_keys, saved.of_gate).flat()});
  saved.gate_up = gate_up_.forward(in, dropout_keys, saved.of_gate_up);
  const Buffer activated = activation_.forward(saved.gate_up);
  device_.run(op::Scale{.out = activated, .in = activated, .row_scales = weights_of(saved)});
  add(out, down_.forward(activated, dropout_keys, saved.of_down));
}

void SharedExpert::backward(const Tensor& in_gradient, Saved saved, const Tensor& in,
                            const Tensor& out_gradient) const {
  const Buffer weights = weights_of(saved);
  const Buffer activated = activation_.forward(saved.gate_up);
  const Buffer weighted = device_.activations(activated.rows, activated.cols);
  device_.run(op::Scale{.out = weighted, .in = activated, .row_scales = weights});
  const Buffer gradient = down_.backward(saved.of_down, weighted, out_gradient);
  const Buffer of_weights = device_.empty(DType::kFp32, 1, in.rows);
  device_.run(op::RowDots{of_weights, gradient, activated});
  device_.run(op::Scale{.out = gradient, .in = gradient, .row_scales = weights});
  activation_.backward(saved.gate_up, gradient);
  add(in_gradient, gate_up_.backward(saved.of_gate_up, in, saved.gate_up));

  device_.run(op::ActivationBackward{.gate_gradient = saved.logits,
                                     .out_gradient = of_weights,
                                     .gate = saved.logits,
                                     .activation = op::Activation::kSigmoid});
  const Buffer of_logits = device_.activations(in.rows, 1);
  device_.run(op::Copy{of_logits.flat(), saved.logits});
  add(in_gradient, gate_.backward(saved.of_gate, in, of_logits));
}

}  // namespace preftune::nn
