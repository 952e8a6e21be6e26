#include "nn/grouped_linear.h"

#include <span>
#include <utility>

#include "nn/matmul.h"

namespace preftune::nn {
namespace {

// Cuts the experts into the longest runs in which key(expert) is the same.
template <class Key>
std::vector<Range> runs_alike(const std::vector<LinearLayout>& experts, const Key& key) {
  std::vector<Range> runs;
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (i == 0 || key(experts[i]) != key(experts[i - 1])) runs.push_back({i, i});
    ++runs.back().end;
  }
  return runs;
}

// Moves part(expert) out of each of them. `held` counts from the first.
template <class Part>
params::Placement stack_of(std::span<LinearLayout> experts, Range held, const Part& part) {
  std::vector<params::Placement> parts;
  parts.reserve(experts.size());
  for (LinearLayout& expert : experts) parts.push_back(std::move(part(expert)));
  return params::stack(std::move(parts), held);
}

LoraLayout stacked_adapters(std::span<LinearLayout> experts, Range held) {
  const LoraLayout& first = experts.front().lora;
  LoraLayout all{.modules = first.modules, .first_input = first.first_input};
  all.a = stack_of(experts, held, [](LinearLayout& expert) -> auto& { return expert.lora.a; });
  for (size_t module = 0; module < all.modules.size(); ++module) {
    all.b.push_back(stack_of(experts, held, [&](LinearLayout& expert) -> auto& { return expert.lora.b[module]; }));
    std::vector<int32_t>& seeds = all.seeds.emplace_back();
    for (int64_t i = held.begin; i < held.end; ++i) seeds.push_back(experts[i].lora.seeds[module].front());
  }
  return all;
}

}  // namespace

// A run of which this rank holds nothing is declared all the same, since every rank lists the same tensors.
GroupedLinear::GroupedLinear(const LayerContext& context, std::vector<LinearLayout> experts, Range held, bool adds_bias)
    : device_(context.device), outputs_(experts.front().weight.rows), held_(held), adds_bias_(adds_bias) {
  if (experts.front().bias) {
    biases_ = &context.parameters.declare(
        stack_of(experts, held, [](LinearLayout& expert) -> auto& { return expert.bias.value(); }),
        context.tuning.linear_role());
  }
  const auto members = [&](Range run) { return std::span(experts).subspan(run.begin, run.size()); };
  for (const Range run : runs_alike(experts, [](const LinearLayout& expert) { return expert.format; })) {
    const Range mine = intersect(run, held);
    params::Placement stack =
        stack_of(members(run), mine.shifted(-run.begin), [](LinearLayout& expert) -> auto& { return expert.weight; });
    const params::Parameter* weight = &declare_weight(context, std::move(stack), experts[run.begin].format);
    if (!mine.empty()) weights_.push_back({mine, weight});
  }
  for (const Range run : runs_alike(experts, [](const LinearLayout& expert) -> auto& { return expert.lora.modules; })) {
    if (experts[run.begin].lora.modules.empty()) continue;
    const Range mine = intersect(run, held);
    Lora lora(context, stacked_adapters(members(run), mine.shifted(-run.begin)));
    if (!mine.empty()) adapters_.push_back({mine, std::move(lora)});
  }
}

void GroupedLinear::forward(const Tensor& out, const Slots& slots, const Tensor& in, Saved& saved) const {
  for (const auto& [experts, weight] : weights_) {
    const op::Groups groups{slots.routing.offsets, experts};
    linear_forward(device_, out, in, {*weight, &groups});
  }
  saved.clear();
  for (const auto& [experts, lora] : adapters_) {
    const op::Groups groups{slots.routing.offsets, experts};
    const Lora::Rows rows{slots.dropout_keys, &groups, slots.routing.tokens};
    lora.add_update(rows, out, saved.emplace_back(lora.project(rows, in)));
  }
  if (biases_ != nullptr && adds_bias_)
    device_.run(op::AddBias{out, by_expert(biases_->value), op::Groups{slots.routing.offsets, held_}.bounds()});
}

void GroupedLinear::backward(const Tensor& in_gradient, const Slots& slots, const Saved& saved, const Tensor& in,
                             const Tensor& out_gradient) const {
  for (const auto& [experts, weight] : weights_) {
    const op::Groups groups{slots.routing.offsets, experts};
    linear_dgrad(device_, in_gradient, out_gradient, {*weight, &groups});
    linear_wgrad(device_, {*weight, &groups}, nullptr, in, out_gradient);
  }
  if (biases_ != nullptr && biases_->role == params::Role::kTrained) {
    device_.run(
        op::SumRows{by_expert(biases_->gradient), out_gradient, op::Groups{slots.routing.offsets, held_}.bounds()});
  }
  for (size_t i = 0; i < adapters_.size(); ++i) {
    const op::Groups groups{slots.routing.offsets, adapters_[i].experts};
    adapters_[i].lora.backward({slots.dropout_keys, &groups, slots.routing.tokens}, in_gradient, saved[i], in,
                               out_gradient);
  }
}

}  // namespace preftune::nn
