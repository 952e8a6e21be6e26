#include "layers/mlp.h"

namespace preftune {

Mlp::Mlp(const LayerContext& context, const std::string& block, int64_t hidden, const MlpSpec& spec)
    : device_(context.device),
      activation_(spec.activation),
      share_(context.my_share_of(spec.inner)),
      gate_and_up_(context, {{block + spec.gate, spec.inner, {share_}}, {block + spec.up, spec.inner, {share_}}},
                   hidden, spec.bias),
      down_(context, block + spec.down, hidden, spec.inner, share_, spec.bias) {}

Buffer Mlp::forward(const Tensor& in, Record& record) const {
  record.gate_and_up = gate_and_up_.forward(in);
  record.activated = device_.activations(in.rows, share_.size());
  device_.run(op::ActivationForward{record.activated, gate_of(record), up_of(record), activation_});
  return down_.forward(record.activated);
}

Buffer Mlp::backward(Record record, const Tensor& in, const Tensor& out_gradient) const {
  const Buffer activated_gradient = down_.backward(record.activated, out_gradient);
  device_.run(op::ActivationBackward{.gate_gradient = gate_of(record),
                                     .up_gradient = up_of(record),
                                     .out_gradient = activated_gradient,
                                     .gate = gate_of(record),
                                     .up = up_of(record),
                                     .activation = activation_});
  return gate_and_up_.backward(in, record.gate_and_up);
}

}  // namespace preftune
