#include "nn/moe.h"

#include <utility>
#include <vector>

namespace preftune::nn {
namespace {

// With fewer, a rank's work would depend too much on how popular its experts are.
constexpr int kLeastExpertsOnRank = 4;
// Slices of an expert that are at least so wide multiply at full speed, and divide its activations as well.
constexpr int64_t kWideSlice = 1024;

// layout(prefix, options) describes a linear layer of the expert whose modules' names follow that prefix.
template <class Layout>
GroupedLinear grouped_linear(const LayerContext& context, const std::string& block, const spec::MoeSpec& spec,
                             const ExpertShard& shard, bool adds_bias, const Layout& layout) {
  const LinearOptions options{.bias = spec.expert.bias, .unsplit = shard.whole, .stored_format = spec.stored_format};
  std::vector<LinearLayout> experts;
  experts.reserve(spec.router.experts);
  for (int i = 0; i < spec.router.experts; ++i)
    experts.push_back(layout(block + spec.prefix + std::to_string(i) + ".", options));
  return {context, std::move(experts), shard.experts, adds_bias};
}

}  // namespace

ExpertShard::ExpertShard(const LayerContext& context, const spec::MoeSpec& spec)
    : whole(spec.router.experts >= kLeastExpertsOnRank * context.tensor.size() &&
            spec.expert.inner < kWideSlice * context.tensor.size()),
      experts(whole ? split(spec.router.experts, context.tensor.size(), context.tensor.rank())
                    : Range{0, spec.router.experts}),
      inner(whole ? Range{0, spec.expert.inner} : context.my_shard_of(spec.expert.inner)) {}

struct Moe::Activations final : Saved {
  Linear::Saved router;
  Routing routes;  // Always kept, for the balancing loss.
  Buffer weights;  // fp32 [1, slots]: the routing's, times the experts' scales if there are any.
  // [slots, ...]. `inputs` and `activated` may be dropped: backward() makes them again.
  Buffer inputs, gate_up, activated;
  Buffer outputs;  // Before the weights and the sum over the group. Kept only if the experts have biases.
  GroupedLinear::Saved of_gate_up, of_down;
  SharedExpert::Saved shared;

  void trim(Keep keep) override {
    if (keep == Keep::kEverything) return;
    inputs = {};
    activated = {};
    if (keep == Keep::kForSelectiveRecompute) return;
    Routing kept = std::move(routes);
    *this = {};
    routes = std::move(kept);
  }
  const op::Routing* routing() const override { return &routes; }
};

Moe::Moe(const LayerContext& context, const std::string& block, int64_t hidden, const spec::MoeSpec& spec)
    : context_(context),
      router_spec_(spec.router),
      has_biases_(spec.expert.bias),
      shard_(context, spec),
      router_inputs_(context.my_shard_of(hidden)),
      router_(context, block + spec.router.name, spec.router.experts, hidden, router_inputs_,
              {.bias = spec.router.bias, .fp32_output = true}),
      activation_(context.device, spec.expert, shard_.inner),
      gate_up_(grouped_linear(context, block, spec, shard_, true,
                              [&](const std::string& prefix, const LinearOptions& options) {
                                return column_parallel(context, gate_up_modules(prefix, spec.expert, shard_.inner),
                                                       hidden, options);
                              })),
      down_(grouped_linear(context, block, spec, shard_, shard_.whole || context.tensor.rank() == 0,
                           [&](const std::string& prefix, const LinearOptions& options) {
                             return row_parallel(context, prefix + spec.expert.down, hidden, spec.expert.inner,
                                                 shard_.inner, options);
                           })) {
  if (!spec.router.expert_scales.empty())
    expert_scales_.emplace(context, block + spec.router.expert_scales, spec.router.experts);
  if (spec.shared) shared_.emplace(context, block, hidden, *spec.shared);
  const double share = static_cast<double>(spec.router.top_k) / spec.router.experts;
  for (const spec::LinearModule& module : spec::linear_modules_of(spec, hidden)) {
    const bool is_expert = module.kind == spec::LinearModule::Kind::kExpert;
    token_flops_ = token_flops_ + flops_of(context.tuning, block, module) * (is_expert ? share : 1);
  }
}

Buffer Moe::forward_routed(const Tensor& in, const Tensor& router_in, const TokenLayout& layout,
                           std::unique_ptr<Saved>& saved) const {
  auto& own = start_saving<Activations>(saved);
  const Tensor& dropout_keys = layout.dropout_keys;
  Device& device = context_.device;
  const Buffer logits = router_.forward(router_in.slice_cols(router_inputs_), dropout_keys, own.router);
  context_.tensor.device().all_reduce(logits);
  own.routes = Routing(device, logits, router_spec_.top_k, router_spec_.normalises);
  own.weights =
      expert_scales_ ? expert_scales_->times(own.routes, own.routes.weights) : Buffer::borrow(own.routes.weights);
  const GroupedLinear::Slots slots{own.routes, dropout_keys};
  // What is kept longest is taken first, so that freeing the rest leaves no gaps below it.
  own.gate_up = device.activations(in.rows * router_spec_.top_k, gate_up_.outputs());
  own.inputs = own.routes.dispatch(device, in);
  // The backward pass sums the weights' gradients over the group, so those of other ranks' slots must come out as zero.
  if (!holds_all_experts() && !has_biases_) device.run(op::Zero{own.gate_up});
  gate_up_.forward(own.gate_up, slots, own.inputs, own.of_gate_up);
  own.activated = activation_.forward(own.gate_up);
  Buffer out = device.activations(in.rows, in.cols);
  own.outputs = device.activations(own.inputs.rows, in.cols);
  if (!holds_all_experts() && has_biases_) device.run(op::Zero{own.outputs});
  down_.forward(own.outputs, slots, own.activated, own.of_down);
  device.run(op::Combine{out, own.outputs, own.routes.slots, own.weights, {own.routes.offsets, shard_.experts}});
  if (!has_biases_) own.outputs = {};
  if (shared_) shared_->forward(out, in, dropout_keys, own.shared);
  return layout.split.sum(std::move(out));
}

// Overwrites own.gate_up with its gradient, and returns that of the slots' weights. Without biases, a weight can as
// well multiply the input of `down` as its output. Its gradient then needs only the inner features, and not the
// outputs, which are the widest thing that a layer would save.
Buffer Moe::backward_to_gate_up(Activations& own, const Tensor& of_slots) const {
  Device& device = context_.device;
  const GroupedLinear::Slots slots{own.routes, own.router.dropout_keys};
  const auto weigh = [&](const Tensor& out, const Tensor& in) {
    device.run(op::Scale{.out = out, .in = in, .row_scales = own.weights});
  };
  Buffer weight_gradients = device.empty(DType::kFp32, 1, of_slots.rows);
  Buffer activated = own.activated.empty() ? activation_.forward(own.gate_up) : std::move(own.activated);
  const Buffer gradient = device.activations(activated.rows, activated.cols);
  if (has_biases_) {
    device.run(op::RowDots{weight_gradients, of_slots, std::exchange(own.outputs, {})});
    weigh(of_slots, of_slots);
    down_.backward(gradient, slots, own.of_down, activated, of_slots);
  } else {
    weigh(activated, activated);
    for (const Buffer& lora_inner : own.of_down) weigh(lora_inner, lora_inner);
    if (!holds_all_experts()) device.run(op::Zero{gradient});
    down_.backward(gradient, slots, own.of_down, activated, of_slots);
    activated = {};  // It is made again without the weights, which costs less than a second buffer of its size.
    device.run(op::RowDots{weight_gradients, gradient, activation_.forward(own.gate_up)});
    weigh(gradient, gradient);
  }
  activation_.backward(own.gate_up, gradient);
  return weight_gradients;
}

Buffer Moe::backward_routed(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                            const Tensor& router_in, const Tensor& out_gradient, Buffer* router_gradient) const {
  auto& own = static_cast<Activations&>(*saved);
  Device& device = context_.device;
  const Routing& routing = own.routes;
  const GroupedLinear::Slots slots{routing, own.router.dropout_keys};
  // The gradient of the experts' outputs, which that of their inputs later overwrites.
  const Buffer of_slots = routing.dispatch(device, out_gradient);
  Buffer weight_gradients = backward_to_gate_up(own, of_slots);
  if (own.inputs.empty()) own.inputs = routing.dispatch(device, in);
  gate_up_.backward(of_slots, slots, own.of_gate_up, own.inputs, own.gate_up);
  Buffer in_gradient = device.activations(in.rows, in.cols);
  device.run(op::Combine{in_gradient, of_slots, routing.slots, {}, {routing.offsets, shard_.experts}});

  context_.tensor.device().all_reduce(weight_gradients);
  if (expert_scales_) weight_gradients = expert_scales_->backward(routing, weight_gradients);
  const Buffer logit_gradients = device.activations(in.rows, routing.probabilities.cols);
  device.run(op::RouteBackward{logit_gradients, weight_gradients, layout.router_gradients, routing});
  if (const Buffer share = router_.backward(own.router, router_in.slice_cols(router_inputs_), logit_gradients);
      router_gradient != nullptr) {
    *router_gradient = layout.split.join_columns(share, router_inputs_, in.cols);
  } else {
    device.run(op::Scale{.out = in_gradient.slice_cols(router_inputs_), .in = share, .accumulate = true});
  }
  if (shared_) shared_->backward(in_gradient, std::move(own.shared), in, out_gradient);
  return layout.split.sum(std::move(in_gradient));
}

}  // namespace preftune::nn
