#include "nn/lora.h"

#include "base/random.h"
#include "nn/matmul.h"

namespace preftune::nn {

Lora::Lora(const LayerContext& context, const std::vector<Module>& modules)
    : device_(context.device),
      scale_(context.tuning.lora->scale),
      dropout_(context.tuning.lora->dropout),
      first_input_(static_cast<uint32_t>(modules.front().a.slices.front().global.cols.begin)) {
  std::vector<params::Placement> all_a;
  for (const Module& module : modules) {
    const Range inner = Range{0, module.a.rows}.shifted(std::ssize(all_a) * module.a.rows);
    parts_.push_back({&context.parameters.declare(module.b, context.tuning.adapter_role()), module.outputs, inner,
                      static_cast<uint32_t>(RandomStream(0).fork(module.name).bits(0))});
    all_a.push_back(module.a);
  }
  a_ = &context.parameters.declare(params::fuse(all_a), context.tuning.adapter_role());
}

void Lora::drop(const Part& part, const Tensor& out, const Tensor& in, const Tensor& keys, bool accumulate) const {
  device_.run(op::Dropout{out, in, keys, part.seed, first_input_, dropout_, accumulate});
}

Buffer Lora::project(const Tensor& in, const Tensor& dropout_keys) const {
  Buffer inner = device_.activations(in.rows, a_->placement.rows);
  if (drops(dropout_keys)) {
    const Buffer dropped = device_.activations(in.rows, in.cols);
    for (const Part& part : parts_) {
      drop(part, dropped, in, dropout_keys, false);
      device_.run(op::Matmul{.out = inner.slice_cols(part.inner),
                             .a = dropped,
                             .b = a_->value.slice_rows(part.inner),
                             .transpose_b = true});
    }
  } else {
    linear_forward(device_, inner, in, *a_);
  }
  device_.run(op::Scale{inner, inner, scale_});
  return inner;
}

void Lora::add_update(const Tensor& out, const Tensor& inner) const {
  for (const Part& part : parts_) {
    device_.run(op::Matmul{.out = out.slice_cols(part.outputs),
                           .a = inner.slice_cols(part.inner),
                           .b = part.b->value,
                           .transpose_b = true,
                           .accumulate = true});
  }
}

void Lora::backward(const Tensor& in_gradient, const Tensor& inner, const Tensor& in, const Tensor& dropout_keys,
                    const Tensor& out_gradient) const {
  const Buffer inner_gradient = device_.activations(inner.rows, inner.cols);
  for (const Part& part : parts_) {
    linear_wgrad(device_, *part.b, nullptr, inner.slice_cols(part.inner), out_gradient.slice_cols(part.outputs));
    linear_dgrad(device_, inner_gradient.slice_cols(part.inner), out_gradient.slice_cols(part.outputs), *part.b);
  }
  device_.run(op::Scale{inner_gradient, inner_gradient, scale_});
  if (!drops(dropout_keys)) {
    linear_wgrad(device_, *a_, nullptr, in, inner_gradient);
    device_.run(op::Matmul{.out = in_gradient, .a = inner_gradient, .b = a_->value, .accumulate = true});
    return;
  }
  // The masks are computed again, which costs less than keeping a dropped copy of the input for each module.
  const Buffer scratch = device_.activations(in.rows, in.cols);
  for (const Part& part : parts_) {
    const Tensor gradient = inner_gradient.slice_cols(part.inner);
    drop(part, scratch, in, dropout_keys, false);
    device_.run(op::Matmul{.out = a_->gradient.slice_rows(part.inner),
                           .a = gradient,
                           .b = scratch,
                           .transpose_a = true,
                           .accumulate = true});
    device_.run(op::Matmul{.out = scratch, .a = gradient, .b = a_->value.slice_rows(part.inner)});
    drop(part, in_gradient, scratch, dropout_keys, true);
  }
}

}  // namespace preftune::nn
