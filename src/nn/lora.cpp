#include "nn/lora.h"

#include <utility>

#include "nn/matmul.h"

namespace preftune::nn {

Lora::Lora(const LayerContext& context, LoraLayout layout)
    : device_(context.device),
      scale_(context.tuning.lora->scale),
      dropout_(context.tuning.lora->dropout),
      first_input_(static_cast<uint32_t>(layout.first_input)),
      inner_size_(layout.modules.back().inner.end) {
  const params::Role role = context.tuning.adapter_role();
  for (size_t i = 0; i < layout.modules.size(); ++i) {
    Part& part =
        parts_.emplace_back(Part{layout.modules[i], &context.parameters.declare(std::move(layout.b[i]), role)});
    if (!layout.a.stacked) {
      part.seed = static_cast<uint32_t>(layout.seeds[i].front());
    } else if (dropout_ > 0) {
      part.expert_seeds = device_.upload(view_of(layout.seeds[i]));
    }
  }
  a_ = &context.parameters.declare(std::move(layout.a), role);
}

void Lora::drop(const Rows& rows, const Part& part, const Tensor& out, const Tensor& in, bool accumulate) const {
  const op::Dropout dropout{out, in, rows.dropout_keys, part.seed, first_input_, dropout_, accumulate};
  if (rows.groups == nullptr) return device_.run(dropout);
  device_.run(op::GroupedDropout{dropout, rows.tokens, part.expert_seeds, *rows.groups});
}

Buffer Lora::project(const Rows& rows, const Tensor& in) const {
  Buffer inner = device_.activations(in.rows, inner_size_);
  if (drops(rows)) {
    const Buffer dropped = device_.activations(in.rows, in.cols);
    for (const Part& part : parts_) {
      drop(rows, part, dropped, in, false);
      linear_forward(device_, inner.slice_cols(part.inner), dropped, {*a_, rows.groups, part.inner});
    }
  } else {
    linear_forward(device_, inner, in, {*a_, rows.groups});
  }
  device_.run(op::Scale{inner, inner, scale_});
  return inner;
}

void Lora::add_update(const Rows& rows, const Tensor& out, const Tensor& inner) const {
  for (const Part& part : parts_)
    linear_forward(device_, out.slice_cols(part.outputs), inner.slice_cols(part.inner), {*part.b, rows.groups},
                   Write::kAdd);
}

void Lora::backward(const Rows& rows, const Tensor& in_gradient, const Tensor& inner, const Tensor& in,
                    const Tensor& out_gradient) const {
  const Buffer inner_gradient = device_.activations(inner.rows, inner.cols);
  for (const Part& part : parts_) {
    const Weight b(*part.b, rows.groups);
    linear_wgrad(device_, b, nullptr, inner.slice_cols(part.inner), out_gradient.slice_cols(part.outputs));
    linear_dgrad(device_, inner_gradient.slice_cols(part.inner), out_gradient.slice_cols(part.outputs), b);
  }
  device_.run(op::Scale{inner_gradient, inner_gradient, scale_});
  if (!drops(rows)) {
    linear_wgrad(device_, {*a_, rows.groups}, nullptr, in, inner_gradient);
    linear_dgrad(device_, in_gradient, inner_gradient, {*a_, rows.groups}, Write::kAdd);
    return;
  }
  // The masks are computed again, which costs less than keeping a dropped copy of the input for each module.
  const Buffer scratch = device_.activations(in.rows, in.cols);
  for (const Part& part : parts_) {
    const Weight a(*a_, rows.groups, part.inner);
    const Tensor gradient = inner_gradient.slice_cols(part.inner);
    drop(rows, part, scratch, in, false);
    linear_wgrad(device_, a, nullptr, scratch, gradient);
    linear_dgrad(device_, scratch, gradient, a);
    drop(rows, part, in_gradient, scratch, true);
  }
}

}  // namespace preftune::nn
