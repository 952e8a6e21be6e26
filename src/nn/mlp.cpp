#include "nn/mlp.h"

namespace preftune::nn {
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
      share_(context.my_shard_of(spec.inner)),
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

void Mlp::widen_and_activate(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  saved.widened = widen_.forward(in, dropout_keys, saved.widen);
  saved.activated = activate(saved.widened);
}

Buffer Mlp::forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  widen_and_activate(in, dropout_keys, saved);
  return down_.forward(saved.activated, dropout_keys, saved.down);
}

Mlp::Saved Mlp::saved_for(const Tensor& in, const Tensor& dropout_keys) const {
  Saved saved;
  widen_and_activate(in, dropout_keys, saved);
  saved.down = down_.saved_for(saved.activated, dropout_keys);
  return saved;
}

Buffer Mlp::backward(Saved saved, const Tensor& in, const Tensor& out_gradient, const SequenceParallel& split) const {
  if (saved.activated.empty()) saved.activated = activate(saved.widened);
  activate_back(saved.widened, down_.backward(saved.down, saved.activated, out_gradient));
  saved.activated = {};
  return widen_.backward(saved.widen, in, saved.widened, &split);
}

}  // namespace preftune::nn
