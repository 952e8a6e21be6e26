#include "nn/moe.h"

#include <utility>

#include "base/error.h"

namespace preftune::nn {

struct Moe::Activations final : Saved {
  Linear::Saved router;
  Routing routing;  // Always kept, for the balancing loss.
  // [slots, ...]. `inputs` and `activated` may be dropped: backward() makes them again.
  Buffer inputs, gate_up, activated;
  Buffer outputs;  // Before the weights and the sum over the group.
  GroupedLinear::Saved of_gate_up, of_down;

  void trim(Keep keep) override {
    if (keep == Keep::kEverything) return;
    inputs = {};
    activated = {};
    if (keep == Keep::kForSelectiveRecompute) return;
    Routing kept = std::move(routing);
    *this = {};
    routing = std::move(kept);
  }
};

Moe::Moe(const LayerContext& context, const std::string& block, int64_t hidden, const spec::MoeSpec& spec)
    : context_(context),
      top_k_(spec.router.top_k),
      router_inputs_(context.my_shard_of(hidden)),
      router_(context, block + spec.router.name, spec.router.experts, hidden, router_inputs_, {.exact = true}) {
  for (int i = 0; i < spec.router.experts; ++i) {
    any_.emplace(context, fmt::format("{}{}{}.", block, spec.prefix, i), hidden, spec.expert);
    gate_up_.add(any_->gate_up());
    down_.add(any_->down());
  }
  const double share = static_cast<double>(spec.router.top_k) / spec.router.experts;
  for (const spec::LinearModule& module : spec::linear_modules_of(spec, hidden)) {
    const bool is_expert = module.kind == spec::LinearModule::Kind::kExpert;
    token_flops_ = token_flops_ + flops_of(context.tuning, block, module) * (is_expert ? share : 1);
  }
}

const Routing* Moe::routing_in(const Saved& saved) {
  const auto* own = dynamic_cast<const Activations*>(&saved);
  return own == nullptr ? nullptr : &own->routing;
}

Buffer Moe::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* /*cache*/,
                    std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  const Tensor& dropout_keys = layout.dropout_keys;
  Device& device = context_.device;
  const Buffer logits = router_.forward(in.slice_cols(router_inputs_), dropout_keys, own.router);
  context_.tensor.device().all_reduce(logits);
  own.routing = Routing(device, logits, top_k_);
  const GroupedLinear::Slots slots{own.routing, dropout_keys};
  own.inputs = own.routing.spread(device, in);
  own.gate_up = gate_up_.forward(slots, own.inputs, own.of_gate_up);
  own.activated = any_->activate(own.gate_up);
  own.outputs = down_.forward(slots, own.activated, own.of_down);
  Buffer out = device.activations(in.rows, in.cols);
  device.run(op::SumSlots{out, own.outputs, own.routing.slots, own.routing.weights});
  return layout.split.sum(std::move(out));
}

Buffer Moe::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                     const Tensor& out_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  Device& device = context_.device;
  const Routing& routing = own.routing;
  const GroupedLinear::Slots slots{routing, own.router.dropout_keys};
  // First the outputs' gradient, then the inputs'.
  const Buffer of_slots = routing.spread(device, out_gradient);
  const Buffer weight_gradients = device.empty(DType::kFp32, 1, of_slots.rows);
  device.run(op::RowDots{weight_gradients, of_slots, own.outputs});
  device.run(op::Scale{.out = of_slots, .in = of_slots, .row_scales = routing.weights});
  own.outputs = {};
  {
    const Buffer activated = own.activated.empty() ? any_->activate(own.gate_up) : std::move(own.activated);
    const Buffer gradient = device.activations(activated.rows, activated.cols);
    down_.backward(gradient, slots, own.of_down, activated, of_slots);
    any_->activate_back(own.gate_up, gradient);
  }
  if (own.inputs.empty()) own.inputs = routing.spread(device, in);
  gate_up_.backward(of_slots, slots, own.of_gate_up, own.inputs, own.gate_up);
  Buffer in_gradient = device.activations(in.rows, in.cols);
  device.run(op::SumSlots{in_gradient, of_slots, routing.slots});

  context_.tensor.device().all_reduce(weight_gradients);
  const Buffer logit_gradients = device.activations(in.rows, routing.probabilities.cols);
  device.run(op::RouteBackward{logit_gradients, weight_gradients, layout.router_gradients, routing});
  device.run(op::Scale{.out = in_gradient.slice_cols(router_inputs_),
                       .in = router_.backward(own.router, in.slice_cols(router_inputs_), logit_gradients),
                       .accumulate = true});
  return layout.split.sum(std::move(in_gradient));
}

}  // namespace preftune::nn
