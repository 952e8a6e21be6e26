#include "nn/mlp.h"

namespace preftune::nn {
namespace {

std::vector<Linear::Module> gate_up_modules(const std::string& prefix, const spec::MlpSpec& spec, Range share) {
  std::vector<Linear::Module> modules;
  if (!spec.gate.empty()) modules.push_back({prefix + spec.gate, spec.inner, {{share}}});
  modules.push_back({prefix + spec.up, spec.inner, {{share}}});
  return modules;
}

}  // namespace

struct Mlp::Activations final : Saved {
  Buffer gate_up;    // [tokens, share], or gate and up side by side
  Buffer activated;  // [tokens, share]. It may be dropped: backward() makes it again.
  Linear::Saved of_gate_up;
  Linear::Saved of_down;

  void trim(Keep keep) override {
    if (keep == Keep::kForSelectiveRecompute) activated = {};
    if (keep <= Keep::kForFullRecompute) *this = {};
  }
};

Mlp::Mlp(const LayerContext& context, const std::string& prefix, int64_t hidden, const spec::MlpSpec& spec)
    : device_(context.device),
      activation_(spec.activation),
      share_(context.my_shard_of(spec.inner)),
      gate_up_(context, gate_up_modules(prefix, spec, share_), hidden, {spec.bias}),
      down_(context, prefix + spec.down, hidden, spec.inner, share_, {spec.bias}),
      token_flops_(flops_of(context.tuning, prefix, spec::linear_modules_of(spec, hidden))) {}

Buffer Mlp::activate(const Tensor& gate_up) const {
  Buffer activated = device_.activations(gate_up.rows, share_.size());
  device_.run(op::ActivationForward{activated, activation_input(gate_up), multiplier(gate_up), activation_});
  return activated;
}

void Mlp::activate_back(const Tensor& gate_up, const Tensor& activated_gradient) const {
  device_.run(op::ActivationBackward{.gate_gradient = activation_input(gate_up),
                                     .up_gradient = multiplier(gate_up),
                                     .out_gradient = activated_gradient,
                                     .gate = activation_input(gate_up),
                                     .up = multiplier(gate_up),
                                     .activation = activation_});
}

Mlp::Activations& Mlp::forward_to_activation(const Tensor& in, const TokenLayout& layout,
                                             std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  own.gate_up = gate_up_.forward(in, layout.dropout_keys, own.of_gate_up);
  own.activated = activate(own.gate_up);
  return own;
}

Buffer Mlp::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* /*cache*/,
                    std::unique_ptr<Saved>& saved) const {
  Activations& own = forward_to_activation(in, layout, saved);
  return layout.split.sum(down_.forward(own.activated, layout.dropout_keys, own.of_down));
}

void Mlp::recompute(const Tensor& in, const TokenLayout& layout, std::unique_ptr<Saved>& saved) const {
  Activations& own = forward_to_activation(in, layout, saved);
  own.of_down = down_.saved_for(own.activated, layout.dropout_keys);
}

Buffer Mlp::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                     const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  if (own.activated.empty()) own.activated = activate(own.gate_up);
  activate_back(own.gate_up, down_.backward(own.of_down, own.activated, out_gradient));
  own.activated = {};
  return gate_up_.backward(own.of_gate_up, in, own.gate_up, &layout.split);
}

}  // namespace preftune::nn
