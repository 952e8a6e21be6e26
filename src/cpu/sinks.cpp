#include <algorithm>
#include <cmath>

#include "backend/sink_operations.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sinks.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

void merge_sinks(const op::MergeSinks& op, Range tokens) {
  const int64_t size = op.head_size();
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t head = 0; head < op.sinks.cols; ++head) {
      float& log_sum_exp = op.log_sum_exp.row<float>(head)[token];
      // In double precision, since an error in the share is common to all of a head's values.
      const double sink = op.sinks.row<float>()[head];
      const double small = std::exp(-std::abs(log_sum_exp - sink));
      const Vector share = splat(static_cast<float>((log_sum_exp < sink ? small : 1) / (1 + small)));
      const Row out = row_of(op.out, token, Range{head, head + 1}.scaled(size));
      for (int64_t i = 0; i < size; i += kLanes) store(out, i, load(out, i) * share);
      log_sum_exp = static_cast<float>(std::max<double>(log_sum_exp, sink) + std::log1p(small));
    }
  }
}

void sink_gradient(const op::SinkGradient& op, int64_t head) {
  const op::MergeSinks& merged = op.merged;
  const Range cols = Range{head, head + 1}.scaled(merged.head_size());
  const float sink = merged.sinks.row<float>()[head];
  double total = 0;
  for (int64_t token = 0; token < merged.out.rows; ++token) {
    const Row out = row_of(merged.out, token, cols);
    const Row gradient = row_of(op.out_gradient, token, cols);
    Vector sums = splat(0);
    for (int64_t i = 0; i < out.size; i += kLanes) sums = hn::MulAdd(load(out, i), load(gradient, i), sums);
    total += std::exp(sink - merged.log_sum_exp.row<float>(head)[token]) * sum_of(sums);
  }
  op.gradient.row<float>()[head] -= static_cast<float>(total);
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(merge_sinks);
HWY_EXPORT(sink_gradient);

void run(Workers& workers, const op::MergeSinks& op) {
  if (op.out.empty()) return;
  workers.for_blocks(Blocks::of_rows(op.out),
                     [&](const Block& block) { HWY_DYNAMIC_DISPATCH(merge_sinks)(op, block.rows); });
}

void run(Workers& workers, const op::SinkGradient& op) {
  workers.for_tasks(op.gradient.cols, [&](int64_t head, int) { HWY_DYNAMIC_DISPATCH(sink_gradient)(op, head); });
}

}  // namespace preftune::cpu
#endif
