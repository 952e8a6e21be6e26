#include "layers/experts.h"

#include <utility>

#include "backend/shape_backend.h"
#include "base/error.h"
#include "layers/row_scatter.h"

namespace preftune {

Experts::Experts(const LayerContext& context, const std::string& block, int64_t hidden, const ExpertsSpec& spec,
                 const MlpSpec& mlp)
    : context_(context),
      spec_(spec),
      router_inputs_(context.my_share_of(hidden)),
      router_(context, block + spec.router, spec.count, hidden, router_inputs_, {.exact = true}) {
  experts_.reserve(spec.count);
  for (int i = 0; i < spec.count; ++i) {
    experts_.emplace_back(context, fmt::format("{}{}{}.", block, spec.prefix, i), hidden, mlp);
  }
}

template <class Work>
void Experts::for_each_busy_expert(const Routing& routing, const Work& work) const {
  for (int e = 0; e < spec_.count; ++e) {
    if (!routing.slots_of_expert[e].empty()) work(e, routing.slots_of_expert[e]);
  }
}

Buffer Experts::sum_by_token(const Tensor& of_slots, const Routing& routing) const {
  Buffer of_tokens = context_.device.zeros(of_slots.dtype, of_slots.rows / spec_.picks, of_slots.cols);
  RowScatter(context_.device, routing.token_of_slot).add(of_tokens, of_slots);
  return of_tokens;
}

Buffer Experts::forward(const Tensor& in, const Tensor& dropout_keys, std::span<const int32_t> host_keys,
                        Record& record) const {
  Device& device = context_.device;
  const Buffer logits = router_.forward(in.slice_cols(router_inputs_), dropout_keys, record.router);
  context_.tensor.device().all_reduce(logits);
  record.routing = has_values(device.backend()) ? Routing(device.download(logits), spec_.count, spec_.picks)
                                                : Routing::lopsided(in.rows, spec_.count, spec_.picks);
  record.inputs = gather_rows(device, in, record.routing.token_of_slot);
  record.weights = device.upload(view_of(record.routing.weight_of_slot));
  if (!host_keys.empty()) {
    std::vector<int32_t> keys = record.routing.token_of_slot;
    for (int32_t& key : keys) key = host_keys[key];
    record.dropout_keys = device.upload(view_of(keys));
  }

  const auto keys_of = [&](Range slots) {
    return host_keys.empty() ? Tensor{} : record.dropout_keys.slice_cols(slots);
  };
  const Mlp& any = experts_.front();
  record.widen.resize(spec_.count);
  record.down.resize(spec_.count);
  record.widened = device.activations(record.inputs.rows, any.widen().outputs());
  for_each_busy_expert(record.routing, [&](int e, Range slots) {
    record.widen[e] = experts_[e].widen().forward_into(record.widened.slice_rows(slots),
                                                       record.inputs.slice_rows(slots), keys_of(slots));
  });
  record.activated = any.activate(record.widened);
  record.outputs = device.activations(record.inputs.rows, in.cols);
  for_each_busy_expert(record.routing, [&](int e, Range slots) {
    record.down[e] = experts_[e].down().forward_into(record.outputs.slice_rows(slots),
                                                     record.activated.slice_rows(slots), keys_of(slots));
  });
  const Buffer weighted = device.activations(record.inputs.rows, in.cols);
  device.run(op::Scale{.out = weighted, .in = record.outputs, .row_scales = record.weights});
  return sum_by_token(weighted, record.routing);
}

Buffer Experts::backward(Record record, const Tensor& in, const Tensor& out_gradient) const {
  Device& device = context_.device;
  const Mlp& any = experts_.front();
  // First the outputs' gradient, then the inputs'.
  const Buffer of_slots = gather_rows(device, out_gradient, record.routing.token_of_slot);
  const Buffer weight_gradients = device.empty(DType::kFp32, 1, of_slots.rows);
  device.run(op::RowDots{weight_gradients, of_slots, record.outputs});
  device.run(op::Scale{.out = of_slots, .in = of_slots, .row_scales = record.weights});
  record.outputs = {};
  {
    const Buffer activated = record.activated.empty() ? any.activate(record.widened) : std::move(record.activated);
    const Buffer gradient = device.activations(activated.rows, activated.cols);
    for_each_busy_expert(record.routing, [&](int e, Range slots) {
      experts_[e].down().backward_into(gradient.slice_rows(slots), record.down[e], activated.slice_rows(slots),
                                       of_slots.slice_rows(slots));
    });
    any.activate_back(record.widened, gradient);
  }
  if (record.inputs.empty()) record.inputs = gather_rows(device, in, record.routing.token_of_slot);
  for_each_busy_expert(record.routing, [&](int e, Range slots) {
    experts_[e].widen().backward_into(of_slots.slice_rows(slots), record.widen[e], record.inputs.slice_rows(slots),
                                      record.widened.slice_rows(slots));
  });
  Buffer in_gradient = sum_by_token(of_slots, record.routing);

  context_.tensor.device().all_reduce(weight_gradients);
  const Buffer logit_gradients = device.activations(out_gradient.rows, spec_.count);
  const Buffer unrounded = device.empty(DType::kFp32, 1, logit_gradients.size());
  if (has_values(device.backend())) {
    device.backend().upload(
        unrounded, view_of(record.routing.backward(device.download(weight_gradients), record.probability_gradients)));
  }
  device.run(op::Copy{logit_gradients.flat(), unrounded});
  device.run(op::Scale{.out = in_gradient.slice_cols(router_inputs_),
                       .in = router_.backward(record.router, in.slice_cols(router_inputs_), logit_gradients),
                       .accumulate = true});

  return in_gradient;
}

}  // namespace preftune
