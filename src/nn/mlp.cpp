#include "nn/mlp.h"

namespace preftune::nn {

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
    : share_(context.my_shard_of(spec.inner)),
      activation_(context.device, spec, share_),
      gate_up_(context, gate_up_modules(prefix, spec, share_), hidden, {spec.bias}),
      down_(context, prefix + spec.down, hidden, spec.inner, share_, {spec.bias}),
      token_flops_(flops_of(context.tuning, prefix, spec::linear_modules_of(spec, hidden))) {}

Mlp::Activations& Mlp::forward_to_activation(const Tensor& in, const TokenLayout& layout,
                                             std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  own.gate_up = gate_up_.forward(in, layout.dropout_keys, own.of_gate_up);
  own.activated = activation_.forward(own.gate_up, down_.spare_cols());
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
  if (own.activated.empty()) own.activated = activation_.forward(own.gate_up, down_.spare_cols());
  activation_.backward(own.gate_up, down_.backward(own.of_down, own.activated, out_gradient));
  own.activated = {};
  return gate_up_.backward(own.of_gate_up, in, own.gate_up, &layout.split);
}

}  // namespace preftune::nn
