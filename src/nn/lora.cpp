#include "nn/lora.h"

#include <utility>

#include "nn/matmul.h"

namespace preftune::nn {

Adapters::Adapters(const LayerContext& context, LoraLayout layout) {
  const params::Role role = context.tuning.adapter_role();
  for (size_t i = 0; i < layout.modules.size(); ++i)
    modules.push_back({layout.modules[i], &context.parameters.declare(std::move(layout.b[i]), role)});
  a = &context.parameters.declare(std::move(layout.a), role);
}

void Adapters::add_update(Device& device, const Tensor& out, const Tensor& inner, const op::Groups* groups) const {
  for (const Module& module : modules) {
    linear_forward(device, out.slice_cols(module.outputs), inner.slice_cols(module.inner), {*module.b, groups},
                   Write::kAdd);
  }
}

Lora::Lora(const LayerContext& context, LoraLayout layout)
    : device_(context.device),
      scale_(context.tuning.lora->scale),
      dropout_(context.tuning.lora->dropout),
      first_input_(static_cast<uint32_t>(layout.first_input)),
      seeds_(seeds_of(layout)),
      adapters_(context, std::move(layout)) {}

std::vector<Lora::Seeds> Lora::seeds_of(const LoraLayout& layout) const {
  std::vector<Seeds> seeds(layout.seeds.size());
  for (size_t i = 0; i < seeds.size(); ++i) {
    if (!layout.a.stacked) {
      seeds[i].dense = static_cast<uint32_t>(layout.seeds[i].front());
    } else if (dropout_ > 0) {
      seeds[i].of_experts = device_.upload(view_of(layout.seeds[i]));
    }
  }
  return seeds;
}

void Lora::drop(const Rows& rows, size_t module, const Tensor& out, const Tensor& in, bool accumulate) const {
  const op::Dropout dropout{out, in, rows.dropout_keys, seeds_[module].dense, first_input_, dropout_, accumulate};
  if (rows.groups == nullptr) return device_.run(dropout);
  device_.run(op::GroupedDropout{dropout, rows.tokens, seeds_[module].of_experts, *rows.groups});
}

Buffer Lora::project(const Rows& rows, const Tensor& in) const {
  Buffer inner = device_.activations(in.rows, adapters_.modules.back().inner.end);
  if (drops(rows)) {
    const Buffer dropped = device_.activations(in.rows, in.cols);
    for (size_t module = 0; module < adapters_.modules.size(); ++module) {
      const Range ranks = adapters_.modules[module].inner;
      drop(rows, module, dropped, in, false);
      linear_forward(device_, inner.slice_cols(ranks), dropped, {*adapters_.a, rows.groups, ranks});
    }
  } else {
    linear_forward(device_, inner, in, {*adapters_.a, rows.groups});
  }
  device_.run(op::Scale{inner, inner, scale_});
  return inner;
}

void Lora::backward(const Rows& rows, const Tensor& in_gradient, const Tensor& inner, const Tensor& in,
                    const Tensor& out_gradient) const {
  const Buffer inner_gradient = device_.activations(inner.rows, inner.cols);
  for (const Adapters::Module& module : adapters_.modules) {
    const Weight b(*module.b, rows.groups);
    linear_wgrad(device_, b, nullptr, inner.slice_cols(module.inner), out_gradient.slice_cols(module.outputs));
    linear_dgrad(device_, inner_gradient.slice_cols(module.inner), out_gradient.slice_cols(module.outputs), b);
  }
  device_.run(op::Scale{inner_gradient, inner_gradient, scale_});
  if (!drops(rows)) {
    linear_wgrad(device_, {*adapters_.a, rows.groups}, nullptr, in, inner_gradient);
    linear_dgrad(device_, in_gradient, inner_gradient, {*adapters_.a, rows.groups}, Write::kAdd);
    return;
  }
  // The masks are computed again, which costs less than keeping a dropped copy of the input for each module.
  const Buffer scratch = device_.activations(in.rows, in.cols);
  for (size_t module = 0; module < adapters_.modules.size(); ++module) {
    const Range ranks = adapters_.modules[module].inner;
    const Weight a(*adapters_.a, rows.groups, ranks);
    const Tensor gradient = inner_gradient.slice_cols(ranks);
    drop(rows, module, scratch, in, false);
    linear_wgrad(device_, a, nullptr, scratch, gradient);
    linear_dgrad(device_, scratch, gradient, a);
    drop(rows, module, in_gradient, scratch, true);
  }
}

}  // namespace preftune::nn
