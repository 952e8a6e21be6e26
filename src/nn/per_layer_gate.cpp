#include "nn/per_layer_gate.h"

namespace preftune::nn {

struct PerLayerGate::Activations final : Saved {
  Buffer gate;  // [tokens, share]
  Linear::Saved of_gate;
  Linear::Saved of_down;

  void trim(Keep keep) override {
    if (keep <= Keep::kForFullRecompute) *this = {};
  }
};

PerLayerGate::PerLayerGate(const LayerContext& context, const std::string& block, int64_t hidden,
                           const spec::PerLayerGateSpec& spec, int64_t layer)
    : device_(context.device),
      activation_(spec.activation),
      share_(context.my_shard_of(spec.width)),
      columns_(share_.shifted(layer * spec.width)),
      gate_(context, {{block + spec.gate, spec.width, {{share_}}}}, hidden, {}),
      down_(context, block + spec.down, hidden, spec.width, share_, {}),
      token_flops_(flops_of(context.tuning, block, spec::linear_modules_of(spec, hidden))) {}

Buffer PerLayerGate::activate(const Tensor& gate, const TokenLayout& layout) const {
  Buffer out = device_.activations(gate.rows, gate.cols);
  device_.run(op::ActivationForward{out, gate, layout.per_layer_inputs.slice_cols(columns_), activation_});
  return out;
}

Buffer PerLayerGate::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* /*cache*/,
                             std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  own.gate = gate_.forward(in, layout.dropout_keys, own.of_gate);
  return layout.split.sum(down_.forward(activate(own.gate, layout), layout.dropout_keys, own.of_down));
}

Buffer PerLayerGate::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                              const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  const Buffer gradient = down_.backward(own.of_down, activate(own.gate, layout), out_gradient);
  device_.run(op::ActivationBackward{.gate_gradient = own.gate,
                                     .up_gradient = layout.per_layer_gradients.slice_cols(columns_),
                                     .out_gradient = gradient,
                                     .gate = own.gate,
                                     .up = layout.per_layer_inputs.slice_cols(columns_),
                                     .activation = activation_});
  return gate_.backward(own.of_gate, in, own.gate, &layout.split);
}

}  // namespace preftune::nn
