#include "nn/grouped_linear.h"

#include <algorithm>

#include "base/error.h"

namespace preftune::nn {

bool GroupedLinear::Run::takes(const Linear& expert) const {
  if (expert.weight_->role != like.weight_->role) return false;
  if (!expert.lora_) return parts.empty();
  return std::ranges::equal(expert.lora_->parts_, parts, {}, &Lora::Part::outputs, &Part::outputs);
}

void GroupedLinear::add(const Linear& expert) {
  require(expert.bias_ == nullptr, "an expert has no bias");
  if (runs_.empty() || !runs_.back().takes(expert)) runs_.push_back({experts_, expert});
  ++experts_;
  Run& run = runs_.back();
  run.weights.push_back(expert.weight_);
  if (!expert.lora_) return;
  run.a.push_back(expert.lora_->a_);
  for (size_t i = 0; const Lora::Part& own : expert.lora_->parts_) {
    if (i == run.parts.size()) run.parts.push_back({own.outputs, own.inner});
    run.parts[i].b.push_back(own.b);
    run.parts[i++].seeds.push_back(own.seed);
  }
}

void GroupedLinear::Run::drop(const Slots& slots, const Part& part, const Tensor& out, const Tensor& in,
                              bool accumulate) const {
  const op::Dropout dropout{out, in, slots.dropout_keys, 0, like.lora_->first_input_, like.lora_->dropout_, accumulate};
  device().run(op::GroupedDropout{dropout, slots.routing.tokens, part.seeds, groups(slots)});
}

// out += B inner, where the result, inner, is scale A dropout(in).
Buffer GroupedLinear::Run::adapt(const Slots& slots, const Tensor& out, const Tensor& in) const {
  const op::Groups mine = groups(slots);
  Buffer inner = device().activations(in.rows, a.front()->placement.rows);
  if (like.lora_->drops(slots.dropout_keys)) {
    const Buffer dropped = device().activations(in.rows, in.cols);
    for (const Part& part : parts) {
      drop(slots, part, dropped, in, false);
      device().run(op::GroupedMatmul{inner.slice_cols(part.inner), dropped,
                                     rows_of(a, &params::Parameter::value, part.inner), mine, true});
    }
  } else {
    linear_forward(device(), inner, in, a, mine);
  }
  device().run(op::Scale{inner, inner, like.lora_->scale_});
  for (const Part& part : parts) {
    device().run(op::GroupedMatmul{.out = out.slice_cols(part.outputs),
                                   .in = inner.slice_cols(part.inner),
                                   .weights = rows_of(part.b, &params::Parameter::value, {0, part.outputs.size()}),
                                   .groups = mine,
                                   .transpose = true,
                                   .accumulate = true});
  }
  return inner;
}

void GroupedLinear::Run::adapt_back(const Tensor& in_gradient, const Slots& slots, const Tensor& inner,
                                    const Tensor& in, const Tensor& out_gradient) const {
  const op::Groups mine = groups(slots);
  const Buffer inner_gradient = device().activations(inner.rows, inner.cols);
  for (const Part& part : parts) {
    const Tensor gradient = out_gradient.slice_cols(part.outputs);
    linear_wgrad(device(), part.b, mine, inner.slice_cols(part.inner), gradient);
    linear_dgrad(device(), inner_gradient.slice_cols(part.inner), gradient, part.b, mine);
  }
  device().run(op::Scale{inner_gradient, inner_gradient, like.lora_->scale_});
  if (!like.lora_->drops(slots.dropout_keys)) {
    linear_wgrad(device(), a, mine, in, inner_gradient);
    device().run(op::GroupedMatmul{.out = in_gradient,
                                   .in = inner_gradient,
                                   .weights = rows_of(a, &params::Parameter::value, {0, inner.cols}),
                                   .groups = mine,
                                   .accumulate = true});
    return;
  }
  const Buffer scratch = device().activations(in.rows, in.cols);
  for (const Part& part : parts) {
    const Tensor gradient = inner_gradient.slice_cols(part.inner);
    drop(slots, part, scratch, in, false);
    device().run(op::GroupedGradient{rows_of(a, &params::Parameter::gradient, part.inner), gradient, scratch, mine});
    device().run(op::GroupedMatmul{scratch, gradient, rows_of(a, &params::Parameter::value, part.inner), mine});
    drop(slots, part, in_gradient, scratch, true);
  }
}

Buffer GroupedLinear::forward(const Slots& slots, const Tensor& in, Saved& saved) const {
  Buffer out = runs_.front().device().activations(in.rows, runs_.front().like.outputs());
  saved.clear();
  for (const Run& run : runs_) {
    linear_forward(run.device(), out, in, run.weights, run.groups(slots));
    saved.push_back(run.parts.empty() ? Buffer() : run.adapt(slots, out, in));
  }
  return out;
}

void GroupedLinear::backward(const Tensor& in_gradient, const Slots& slots, const Saved& saved, const Tensor& in,
                             const Tensor& out_gradient) const {
  for (size_t i = 0; i < runs_.size(); ++i) {
    const Run& run = runs_[i];
    linear_dgrad(run.device(), in_gradient, out_gradient, run.weights, run.groups(slots));
    if (!run.parts.empty()) run.adapt_back(in_gradient, slots, saved[i], in, out_gradient);
    linear_wgrad(run.device(), run.weights, run.groups(slots), in, out_gradient);
  }
}

}  // namespace preftune::nn
