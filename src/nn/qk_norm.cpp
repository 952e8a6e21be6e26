#include "nn/qk_norm.h"

namespace preftune::nn {

QkNorm::QkNorm(const LayerContext& context, const std::string& name, const spec::AttentionSpec& attention,
               const spec::NormSpec& norm, int heads, const params::OutputShard& mine)
    : context_(context),
      spans_ranks_(attention.qk_norm == spec::QkNorm::kAllHeads && context.tensor.size() > 1),
      all_columns_(int64_t{heads} * attention.head_size),
      held_(mine.held.scaled(attention.head_size)),
      owned_(Range{mine.held.begin + mine.borrowed, mine.held.end}.scaled(attention.head_size)),
      norm_(context, name, attention.qk_norm == spec::QkNorm::kAllHeads ? all_columns_ : attention.head_size, norm,
            params::Gradient::kPartial) {}

// A norm that spans ranks is computed whole on each, from the sum of every rank's columns among zeros.
Buffer QkNorm::forward(const Tensor& heads) const {
  Device& device = context_.device;
  if (!spans_ranks_) {
    Buffer in = device.activations(heads.rows, heads.cols);
    device.run(op::Copy{in, heads});
    norm_.forward(heads, in);
    return in;
  }
  Buffer in = device.zeros(heads.dtype, heads.rows, all_columns_);
  device.run(op::Copy{in.slice_cols(owned_), heads.slice_cols(owned_.shifted(-held_.begin))});
  context_.tensor.device().all_reduce(in);
  const Buffer out = device.activations(in.rows, in.cols);
  norm_.forward(out, in);
  device.run(op::Copy{heads, out.slice_cols(held_)});
  return in;
}

// The backward pass is linear in the gradient, so each rank takes its own share through it, and the results are summed.
void QkNorm::backward(const Tensor& saved, const Tensor& gradient) const {
  if (!spans_ranks_) {
    norm_.backward(gradient, saved, gradient);
    return;
  }
  Device& device = context_.device;
  const Buffer all = device.zeros(gradient.dtype, gradient.rows, all_columns_);
  device.run(op::Copy{all.slice_cols(held_), gradient});
  norm_.backward(all, saved, all);
  context_.tensor.device().all_reduce(all);
  // The gradients of a shared head's weights are summed over its holders later, so only its owner takes this one.
  device.run(op::Zero{all.slice_cols({held_.begin, owned_.begin})});
  device.run(op::Copy{gradient, all.slice_cols(held_)});
}

}  // namespace preftune::nn
