#include "layers/experts.h"

#include <utility>

#include "base/error.h"

namespace preftune {

Experts::Experts(const LayerContext& context, const std::string& block, int64_t hidden, const ExpertsSpec& spec,
                 const MlpSpec& mlp)
    : context_(context),
      picks_(spec.picks),
      router_inputs_(context.my_share_of(hidden)),
      router_(context, block + spec.router, spec.count, hidden, router_inputs_, {.exact = true}) {
  for (int i = 0; i < spec.count; ++i) {
    any_.emplace(context, fmt::format("{}{}{}.", block, spec.prefix, i), hidden, mlp);
    widen_.add(any_->widen());
    down_.add(any_->down());
  }
}

Buffer Experts::forward(const Tensor& in, const Tensor& dropout_keys, Record& record) const {
  Device& device = context_.device;
  const Buffer logits = router_.forward(in.slice_cols(router_inputs_), dropout_keys, record.router);
  context_.tensor.device().all_reduce(logits);
  record.routing = Routing(device, logits, picks_);
  const GroupedLinear::Slots slots{record.routing, dropout_keys};
  record.inputs = record.routing.spread(device, in);
  record.widened = widen_.forward(slots, record.inputs, record.widen);
  record.activated = any_->activate(record.widened);
  record.outputs = down_.forward(slots, record.activated, record.down);
  Buffer out = device.activations(in.rows, in.cols);
  device.run(op::SumSlots{out, record.outputs, record.routing.slots, record.routing.weights});
  return out;
}

Buffer Experts::backward(Record record, const Tensor& in, const Tensor& out_gradient) const {
  Device& device = context_.device;
  const Routing& routing = record.routing;
  const GroupedLinear::Slots slots{routing, record.router.dropout_keys};
  // First the outputs' gradient, then the inputs'.
  const Buffer of_slots = routing.spread(device, out_gradient);
  const Buffer weight_gradients = device.empty(DType::kFp32, 1, of_slots.rows);
  device.run(op::RowDots{weight_gradients, of_slots, record.outputs});
  device.run(op::Scale{.out = of_slots, .in = of_slots, .row_scales = routing.weights});
  record.outputs = {};
  {
    const Buffer activated = record.activated.empty() ? any_->activate(record.widened) : std::move(record.activated);
    const Buffer gradient = device.activations(activated.rows, activated.cols);
    down_.backward(gradient, slots, record.down, activated, of_slots);
    any_->activate_back(record.widened, gradient);
  }
  if (record.inputs.empty()) record.inputs = routing.spread(device, in);
  widen_.backward(of_slots, slots, record.widen, record.inputs, record.widened);
  Buffer in_gradient = device.activations(in.rows, in.cols);
  device.run(op::SumSlots{in_gradient, of_slots, routing.slots});

  context_.tensor.device().all_reduce(weight_gradients);
  const Buffer logit_gradients = device.activations(in.rows, routing.probabilities.cols);
  device.run(op::RouteBackward{logit_gradients, weight_gradients, record.probability_gradients, routing});
  device.run(op::Scale{.out = in_gradient.slice_cols(router_inputs_),
                       .in = router_.backward(record.router, in.slice_cols(router_inputs_), logit_gradients),
                       .accumulate = true});
  return in_gradient;
}

}  // namespace preftune
