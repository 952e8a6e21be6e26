#include "nn/moe.h"

#include <utility>

#include "base/error.h"

namespace preftune::nn {

Experts::Experts(const LayerContext& context, const std::string& block, int64_t hidden, const ExpertsSpec& spec,
                 const MlpSpec& mlp)
    : context_(context),
      picks_(spec.picks),
      router_inputs_(context.my_shard_of(hidden)),
      router_(context, block + spec.router, spec.count, hidden, router_inputs_, {.exact = true}) {
  for (int i = 0; i < spec.count; ++i) {
    any_.emplace(context, fmt::format("{}{}{}.", block, spec.prefix, i), hidden, mlp);
    widen_.add(any_->widen());
    down_.add(any_->down());
  }
}

Buffer Experts::forward(const Tensor& in, const Tensor& dropout_keys, Saved& saved) const {
  Device& device = context_.device;
  const Buffer logits = router_.forward(in.slice_cols(router_inputs_), dropout_keys, saved.router);
  context_.tensor.device().all_reduce(logits);
  saved.routing = Routing(device, logits, picks_);
  const GroupedLinear::Slots slots{saved.routing, dropout_keys};
  saved.inputs = saved.routing.spread(device, in);
  saved.widened = widen_.forward(slots, saved.inputs, saved.widen);
  saved.activated = any_->activate(saved.widened);
  saved.outputs = down_.forward(slots, saved.activated, saved.down);
  Buffer out = device.activations(in.rows, in.cols);
  device.run(op::SumSlots{out, saved.outputs, saved.routing.slots, saved.routing.weights});
  return out;
}

Buffer Experts::backward(Saved saved, const Tensor& in, const Tensor& out_gradient) const {
  Device& device = context_.device;
  const Routing& routing = saved.routing;
  const GroupedLinear::Slots slots{routing, saved.router.dropout_keys};
  // First the outputs' gradient, then the inputs'.
  const Buffer of_slots = routing.spread(device, out_gradient);
  const Buffer weight_gradients = device.empty(DType::kFp32, 1, of_slots.rows);
  device.run(op::RowDots{weight_gradients, of_slots, saved.outputs});
  device.run(op::Scale{.out = of_slots, .in = of_slots, .row_scales = routing.weights});
  saved.outputs = {};
  {
    const Buffer activated = saved.activated.empty() ? any_->activate(saved.widened) : std::move(saved.activated);
    const Buffer gradient = device.activations(activated.rows, activated.cols);
    down_.backward(gradient, slots, saved.down, activated, of_slots);
    any_->activate_back(saved.widened, gradient);
  }
  if (saved.inputs.empty()) saved.inputs = routing.spread(device, in);
  widen_.backward(of_slots, slots, saved.widen, saved.inputs, saved.widened);
  Buffer in_gradient = device.activations(in.rows, in.cols);
  device.run(op::SumSlots{in_gradient, of_slots, routing.slots});

  context_.tensor.device().all_reduce(weight_gradients);
  const Buffer logit_gradients = device.activations(in.rows, routing.probabilities.cols);
  device.run(op::RouteBackward{logit_gradients, weight_gradients, saved.probability_gradients, routing});
  device.run(op::Scale{.out = in_gradient.slice_cols(router_inputs_),
                       .in = router_.backward(saved.router, in.slice_cols(router_inputs_), logit_gradients),
                       .accumulate = true});
  return in_gradient;
}

}  // namespace preftune::nn
