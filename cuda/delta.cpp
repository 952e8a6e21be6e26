#include "cuda/delta.h"

#include <cstdint>

#include "base/error.h"
#include "cuda/delta_kernels.h"
#include "cuda/operands.h"

namespace preftune::cuda {
namespace {

void check_sequences(const op::Sequences& sequences, int64_t rows, const Tensor& cache, int64_t state_size) {
  const int64_t count = std::ssize(sequences.segments);
  expect_type(sequences.device_segments, DType::kInt32);
  expect_type(sequences.cache_rows, DType::kInt32);
  require(sequences.device_segments.bytes() == static_cast<int64_t>(sequences.segments.size_bytes()),
          "the device has all the segments");
  require(sequences.cache_rows.size() == (cache.empty() ? 0 : count), "with a cache, each segment has a row of it");
  require(cache.empty() || cache.cols == state_size, "a row of the cache holds one state");
  int64_t next_row = 0;
  int32_t followers_left = 0;
  for (const op::Segment& segment : sequences.segments) {
    require(segment.query_begin == next_row && segment.query_count > 0, "the segments cover the rows in order");
    next_row += segment.query_count;
    if (!cache.empty()) continue;
    const bool follows = followers_left > 0;
    require(follows == (segment.prefix_count > 0) && !(follows && segment.followers > 0),
            "without a cache, the segments with a prefix are the followers");
    followers_left = follows ? followers_left - 1 : segment.followers;
  }
  require(next_row == rows && followers_left == 0, "the segments cover all rows, with all their followers");
}

void check_convolution(const op::Convolution& convolution, const Tensor& cache) {
  const Tensor& in = convolution.in;
  require(convolution.width >= 2 && convolution.width <= op::Convolution::kMostWidth &&
              convolution.weight.size() == in.cols * convolution.width,
          "each channel has a weight of a width that the kernels take");
  check_sequences(convolution.sequences, in.rows, cache, (convolution.width - 1) * in.cols);
}

void check_rule(const op::DeltaRule& rule, const Tensor& cache, const Tensor& scratch, int64_t scratch_size) {
  for (const int size : {rule.key_size, rule.value_size}) {
    require(size > 0 && size <= op::DeltaRule::kMostSize && size % op::DeltaRule::kSizeStep == 0,
            "the delta rule's heads have sizes that the kernels take");
  }
  require(rule.key_heads() > 0 && rule.k.cols % rule.key_size == 0 && rule.value_heads() % rule.key_heads() == 0 &&
              rule.v.cols == rule.value_heads() * rule.value_size,
          "each key head has a whole group of value heads");
  require(rule.k.rows == rule.v.rows && rule.a.rows == rule.v.rows && rule.log_rate.size() == rule.value_heads(),
          "each token and head has its gates");
  expect_shape(rule.k, {rule.q});
  expect_shape(rule.a, {rule.b});
  expect_shape(rule.log_rate, {rule.a_bias});
  check_sequences(rule.sequences, rule.v.rows, cache, rule.state_size());
  expect_type(scratch, DType::kFp32);
  require(scratch_size == 0 || (scratch.size() >= scratch_size && rows_aligned(4, {scratch})),
          "the delta rule has all its scratch, aligned");
}

}  // namespace

void check_operands(const op::ConvolutionForward& op) {
  if (op.convolution.in.empty()) return;
  check_convolution(op.convolution, op.cache);
  expect_shape(op.convolution.in, {op.out});
}

void check_operands(const op::ConvolutionBackward& op) {
  if (op.convolution.in.empty()) return;
  check_convolution(op.convolution, {});
  expect_shape(op.convolution.in, {op.in_gradient, op.out_gradient});
  expect_shape(op.convolution.weight, {op.weight_gradient});
}

void check_operands(const op::DeltaRuleForward& op) {
  if (op.rule.v.empty()) return;
  check_rule(op.rule, op.cache, op.scratch, op.rule.forward_scratch());
  expect_shape(op.rule.v, {op.out});
}

void check_operands(const op::DeltaRuleBackward& op) {
  if (op.rule.v.empty()) return;
  check_rule(op.rule, {}, op.scratch, op.rule.backward_scratch());
  expect_shape(op.rule.k, {op.q_gradient, op.k_gradient});
  expect_shape(op.rule.v, {op.v_gradient, op.out_gradient});
  expect_shape(op.rule.a, {op.a_gradient, op.b_gradient});
  expect_shape(op.rule.log_rate, {op.log_rate_gradient, op.a_bias_gradient});
}

void run(const op::DeltaRuleForward& op, const Context& context) {
  if (op.rule.v.empty()) return;
  prepare_chunks(op.rule, op.scratch, context.stream);
  scan_states(op.rule, op.scratch, op.cache, context.stream);
  chunk_outputs(op, context.stream);
}

void run(const op::DeltaRuleBackward& op, const Context& context) {
  if (op.rule.v.empty()) return;
  prepare_chunks(op.rule, op.scratch, context.stream);
  scan_states(op.rule, op.scratch, {}, context.stream);
  chunk_outputs_backward(op, context.stream);
  scan_state_gradients(op, context.stream);
  chunk_gradients(op, context);
}

}  // namespace preftune::cuda
