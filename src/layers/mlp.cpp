#include "layers/mlp.h"

namespace preftune {
namespace {

std::vector<Linear::Module> widening_modules(const std::string& prefix, const MlpSpec& spec, Range share) {
  std::vector<Linear::Module> modules;
  if (!spec.gate.empty()) modules.push_back({prefix + spec.gate, spec.inner, {{share}}});
  modules.push_back({prefix + spec.up, spec.inner, {{share}}});
  return modules;
}

}  // namespace

Mlp::Mlp(const LayerContext& context, const std::string& prefix, int64_t hidden, const MlpSpec& spec)
    : device_(context.device),
      activation_(spec.activation),
      share_(context.my_share_of(spec.inner)),
      widen_(context, widening_modules(prefix, spec, share_), hidden, {spec.bias}),
      down_(context, prefix + spec.down, hidden, spec.inner, share_, {spec.bias}) {}

Buffer Mlp::activate(const Tensor& widened) const {
  Buffer activated = device_.activations(widened.rows, share_.size());
  device_.run(op::ActivationForward{activated, activation_input(widened), multiplier(widened), activation_});
  return activated;
}

void Mlp::activate_back(const Tensor& widened, const Tensor& activated_gradient) const {
  device_.run(op::ActivationBackward{.gate_gradient = activation_input(widened),
                                     .up_gradient = multiplier(widened),
                                     .out_gradient = activated_gradient,
                                     .gate = activation_input(widened),
                                     .up = multiplier(widened),
                                     .activation = activation_});
}

void Mlp::widen_and_activate(const Tensor& in, const Tensor& dropout_keys, Record& record) const {
  record.widened = widen_.forward(in, dropout_keys, record.widen);
  record.activated = activate(record.widened);
}

Buffer Mlp::forward(const Tensor& in, const Tensor& dropout_keys, Record& record) const {
  widen_and_activate(in, dropout_keys, record);
  return down_.forward(record.activated, dropout_keys, record.down);
}

Mlp::Record Mlp::record_of(const Tensor& in, const Tensor& dropout_keys) const {
  Record record;
  widen_and_activate(in, dropout_keys, record);
  record.down = down_.record_of(record.activated, dropout_keys);
  return record;
}

Buffer Mlp::backward(Record record, const Tensor& in, const Tensor& out_gradient, const TokenSplit& split) const {
  if (record.activated.empty()) record.activated = activate(record.widened);
  activate_back(record.widened, down_.backward(record.down, record.activated, out_gradient));
  record.activated = {};
  return widen_.backward(record.widen, in, record.widened, &split);
}

}  // namespace preftune
