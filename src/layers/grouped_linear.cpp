#include "layers/grouped_linear.h"

#include <algorithm>

#include "base/error.h"

namespace preftune {

bool GroupedLinear::Run::takes(const Linear& expert) const {
  if (expert.weight_->role != like.weight_->role) return false;
  if (!expert.low_rank_) return parts.empty();
  return std::ranges::equal(expert.low_rank_->parts_, parts, {}, &LowRank::Part::outputs, &Part::outputs);
}

void GroupedLinear::add(const Linear& expert) {
  require(expert.bias_ == nullptr, "an expert has no bias");
  if (runs_.empty() || !runs_.back().takes(expert)) runs_.push_back({experts_, expert});
  ++experts_;
  Run& run = runs_.back();
  run.weights.push_back(expert.weight_);
  if (!expert.low_rank_) return;
  run.a.push_back(expert.low_rank_->a_);
  for (size_t i = 0; const LowRank::Part& own : expert.low_rank_->parts_) {
    if (i == run.parts.size()) run.parts.push_back({own.outputs, own.inner});
    run.parts[i].b.push_back(own.b);
    run.parts[i++].seeds.push_back(own.seed);
  }
}

void GroupedLinear::Run::drop(const Slots& slots, const Part& part, const Tensor& out, const Tensor& in,
                              bool accumulate) const {
  const op::Dropout dropout{
      out, in, slots.dropout_keys, 0, like.low_rank_->first_input_, like.low_rank_->dropout_, accumulate};
  device().run(op::GroupedDropout{dropout, slots.routing.tokens, part.seeds, groups(slots)});
}

// out += B inner, where the result, inner, is scale A dropout(in).
Buffer GroupedLinear::Run::adapt(const Slots& slots, const Tensor& out, const Tensor& in) const {
  const op::Groups mine = groups(slots);
  Buffer inner = device().activations(in.rows, a.front()->placement.rows);
  if (like.low_rank_->drops(slots.dropout_keys)) {
    const Buffer dropped = device().activations(in.rows, in.cols);
    for (const Part& part : parts) {
      drop(slots, part, dropped, in, false);
      device().run(op::GroupedMatmul{inner.slice_cols(part.inner), dropped, rows_of(a, &Parameter::value, part.inner),
                                     mine, true});
    }
  } else {
    multiply(device(), inner, in, a, mine);
  }
  device().run(op::Scale{inner, inner, like.low_rank_->scale_});
  for (const Part& part : parts) {
    device().run(op::GroupedMatmul{.out = out.slice_cols(part.outputs),
                                   .in = inner.slice_cols(part.inner),
                                   .weights = rows_of(part.b, &Parameter::value, {0, part.outputs.size()}),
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
    add_gradients(device(), part.b, mine, inner.slice_cols(part.inner), gradient);
    multiply_back(device(), inner_gradient.slice_cols(part.inner), gradient, part.b, mine);
  }
  device().run(op::Scale{inner_gradient, inner_gradient, like.low_rank_->scale_});
  if (!like.low_rank_->drops(slots.dropout_keys)) {
    add_gradients(device(), a, mine, in, inner_gradient);
    device().run(op::GroupedMatmul{.out = in_gradient,
                                   .in = inner_gradient,
                                   .weights = rows_of(a, &Parameter::value, {0, inner.cols}),
                                   .groups = mine,
                                   .accumulate = true});
    return;
  }
  const Buffer scratch = device().activations(in.rows, in.cols);
  for (const Part& part : parts) {
    const Tensor gradient = inner_gradient.slice_cols(part.inner);
    drop(slots, part, scratch, in, false);
    device().run(op::GroupedGradient{rows_of(a, &Parameter::gradient, part.inner), gradient, scratch, mine});
    device().run(op::GroupedMatmul{scratch, gradient, rows_of(a, &Parameter::value, part.inner), mine});
    drop(slots, part, in_gradient, scratch, true);
  }
}

Buffer GroupedLinear::forward(const Slots& slots, const Tensor& in, Record& record) const {
  Buffer out = runs_.front().device().activations(in.rows, runs_.front().like.outputs());
  record.clear();
  for (const Run& run : runs_) {
    multiply(run.device(), out, in, run.weights, run.groups(slots));
    record.push_back(run.parts.empty() ? Buffer() : run.adapt(slots, out, in));
  }
  return out;
}

void GroupedLinear::backward(const Tensor& in_gradient, const Slots& slots, const Record& record, const Tensor& in,
                             const Tensor& out_gradient) const {
  for (size_t i = 0; i < runs_.size(); ++i) {
    const Run& run = runs_[i];
    multiply_back(run.device(), in_gradient, out_gradient, run.weights, run.groups(slots));
    if (!run.parts.empty()) run.adapt_back(in_gradient, slots, record[i], in, out_gradient);
    add_gradients(run.device(), run.weights, run.groups(slots), in, out_gradient);
  }
}

}  // namespace preftune
