#include "backend/cost.h"

#include <algorithm>
#include <cmath>

#include "backend/delta_operations.h"
#include "backend/divergence_operations.h"
#include "backend/expert_operations.h"
#include "backend/lora_operations.h"
#include "backend/moment_operations.h"
#include "backend/sampling_operations.h"
#include "backend/sink_operations.h"
#include "base/error.h"

namespace preftune::inline backend {
namespace {

// Two for each term: a multiplication and an addition.
double product_flops(const Tensor& out, int64_t inner) { return 2 * static_cast<double>(out.size() * inner); }

// Of one of attention's products, which has a term for each key that a query sees.
double attention_product_flops(const op::Attention& attention) {
  int64_t pairs = 0;
  for (const op::Segment& segment : attention.segments) {
    const int64_t end = segment.prefix_count + segment.key_count;
    pairs += visible_pairs(end, attention.window) - visible_pairs(end - segment.query_count, attention.window);
  }
  return 2 * static_cast<double>(pairs * attention.q.cols);
}

// Stands for the keys, or the values, that the segments read.
Tensor keys_read(const op::Attention& attention) {
  int64_t keys = 0;
  for (const op::Segment& segment : attention.segments) {
    const int64_t all = segment.prefix_count + segment.key_count;
    keys += attention.window > 0 ? std::min(all, int64_t{attention.window} + segment.query_count - 1) : all;
  }
  return Tensor::dense(nullptr, attention.k.dtype, keys, attention.k.cols);
}

Tensor with_rows(const Tensor& like, double rows) {
  return Tensor::dense(like.data, like.dtype, std::llround(rows), like.cols);
}

// Stands for the rows of a cache that the segments read, or write.
Tensor states_of(const Tensor& cache, const op::Sequences& sequences) {
  return with_rows(cache, static_cast<double>(sequences.segments.size()));
}

// Each token reads the state with its key and with its query, and writes to it.
double delta_rule_flops(const op::DeltaRule& rule) { return 6 * static_cast<double>(rule.q.rows * rule.state_size()); }

double taken_rows(const op::Groups& groups, int64_t rows) {
  return groups.mean_rows(rows) * static_cast<double>(groups.count());
}

// The host does not know the groups' sizes, and counts them as equal. `own` stands for what a group with rows moves of
// its own matrix.
Cost grouped_product_cost(std::string_view name, const Tensor& a, const Tensor& b, const Tensor& own,
                          const op::Groups& groups) {
  const double rows = taken_rows(groups, a.rows);
  const double busy = std::min(rows, static_cast<double>(groups.count()));
  return {name,
          {with_rows(a, rows), with_rows(b, rows), with_rows(own, busy * static_cast<double>(own.rows))},
          2 * rows * static_cast<double>(a.cols * b.cols)};
}

}  // namespace

Cost::Cost(std::string_view name, std::initializer_list<Tensor> tensors, double flops) : name(name), flops(flops) {
  require(tensors.size() <= traffic.size(), "a cost has room for its tensors");
  std::ranges::transform(tensors, traffic.begin(), [](const Tensor& one) { return Traffic{one.data, one.bytes()}; });
}

double Cost::bytes() const {
  int64_t sum = 0;
  for (const Traffic& one : traffic) sum += one.bytes;
  return static_cast<double>(sum);
}

int64_t visible_pairs(int64_t length, int window) {
  const int64_t widest = window > 0 ? std::min<int64_t>(window, length) : length;
  return widest * (widest + 1) / 2 + (length - widest) * widest;
}

Cost cost_of(const op::Zero& op) { return {"zero", {op.to}}; }
Cost cost_of(const op::Copy& op) { return {"copy", {op.to, op.from}}; }
Cost cost_of(const op::Scale& op) { return {"scale", {op.out, op.in}}; }
Cost cost_of(const op::RowDots& op) { return {"row_dots", {op.a, op.b}}; }
Cost cost_of(const op::Dropout& op) { return {"dropout", {op.out, op.in}}; }
Cost cost_of(const op::Dequantize& op) { return {"dequantize", {op.out, op.weight.codes}}; }
Cost cost_of(const op::AddBias& op) { return {"add_bias", {op.out, op.out}}; }
Cost cost_of(const op::SumRows& op) { return {"sum_rows", {op.in}}; }
Cost cost_of(const op::GatherRows& op) { return {"gather_rows", {op.out, op.out}}; }
Cost cost_of(const op::ScatterAddRows& op) {
  return {"scatter_add_rows", {op.in, op.in, op.accumulate ? op.in : Tensor{}}};
}
Cost cost_of(const op::NormForward& op) { return {"norm_forward", {op.out, op.sum, op.residual, op.branch}}; }
Cost cost_of(const op::NormBackward& op) {
  return {"norm_backward", {op.sum, op.sum, op.sum, op.out_gradient, op.branch_gradient}};
}
Cost cost_of(const op::HeadNormForward& op) { return {"head_norm_forward", {op.out, op.in}}; }
Cost cost_of(const op::HeadNormBackward& op) {
  return {"head_norm_backward", {op.in_gradient, op.out_gradient, op.in}};
}
Cost cost_of(const op::Rotary& op) { return {"rotary", {op.heads, op.heads}}; }
Cost cost_of(const op::MergeSinks& op) { return {"merge_sinks", {op.out, op.out, op.log_sum_exp, op.log_sum_exp}}; }
Cost cost_of(const op::SinkGradient& op) {
  return {"sink_gradient", {op.out_gradient, op.merged.out, op.merged.log_sum_exp}};
}
Cost cost_of(const op::ActivationForward& op) { return {"activation_forward", {op.out, op.gate, op.up}}; }
Cost cost_of(const op::ActivationBackward& op) {
  return {"activation_backward", {op.out_gradient, op.gate, op.gate, op.up, op.up}};
}
Cost cost_of(const op::LogitStatistics& op) { return {"logit_statistics", {op.logits}}; }
Cost cost_of(const op::LogitGradient& op) { return {"logit_gradient", {op.out, op.logits}}; }
Cost cost_of(const op::DivergenceStatistics& op) {
  return {"divergence_statistics", {op.student.logits, op.teacher.logits}};
}
Cost cost_of(const op::DivergenceGradient& op) {
  return {"divergence_gradient", {op.out, op.student.logits, op.teacher.logits}};
}
Cost cost_of(const op::SumSquares& op) { return {"sum_squares", {op.in}}; }
Cost cost_of(const op::MomentScales& op) { return {"moment_scales", {op.moments.split_scales}}; }
Cost cost_of(const op::SampleLogits& op) { return {"sample_logits", {op.candidates.logits}}; }
Cost cost_of(const op::FilterThresholds& op) { return {"filter_thresholds", {op.candidates.logits}}; }
Cost cost_of(const op::PenalizeRepeats& op) { return {"penalize_repeats", {op.out, op.logits, op.seen}}; }

// Weights are [outputs, inputs], so what is transposed tells a linear layer's three products apart.
Cost cost_of(const op::Matmul& op) {
  const char* name = op.transpose_a   ? "matmul_weight_gradient"
                     : op.transpose_b ? "matmul_forward"
                                      : "matmul_input_gradient";
  return {name, {op.out, op.accumulate ? op.out : Tensor{}, op.a, op.b}, product_flops(op.out, op.inner())};
}

Cost cost_of(const op::QuantisedMatmul& op) {
  return {"quantised_matmul", {op.weight.codes, op.weight.scales}, product_flops(op.out, op.in.cols)};
}

Cost cost_of(const op::CopyBlocks& op) {
  Cost cost{"copy_blocks", {}};
  for (const op::CopyBlocks::Block& block : op.blocks) cost.traffic.front().bytes += 2 * block.to.bytes();
  return cost;
}

Cost cost_of(const op::LoraProject& op) {
  return {"lora_project", {op.inner, op.copy, op.in, op.lora.a}, product_flops(op.inner, op.in.cols)};
}

Cost cost_of(const op::LoraInputGradient& op) {
  return {"lora_input_gradient",
          {op.in_gradient, op.in_gradient, op.inner_gradient, op.lora.a},
          product_flops(op.in_gradient, op.inner_gradient.cols)};
}

Cost cost_of(const op::LoraGradients& op) {
  Tensor out_gradient = Tensor::dense(nullptr, op.in.dtype, op.in.rows, 0);
  for (const Tensor& part : op.out_gradients) out_gradient.cols += part.cols;
  const Tensor b_gradient = Tensor::dense(nullptr, DType::kFp32, out_gradient.cols, op.lora.rank);
  return {"lora_gradients",
          {op.a_gradient, op.a_gradient, b_gradient, b_gradient, out_gradient, op.inner_gradient, op.inner, op.in},
          product_flops(op.a_gradient, op.in.rows) + product_flops(b_gradient, op.in.rows)};
}

Cost cost_of(const op::Route& op) {
  const op::Routing& routing = op.routing;
  return {"route", {op.logits, routing.probabilities, routing.top_k, routing.slots, routing.tokens, routing.weights}};
}
Cost cost_of(const op::RouteBackward& op) {
  return {"route_backward",
          {op.logit_gradients, op.weight_gradients, op.routing.top_k, op.routing.slots, op.routing.weights}};
}
Cost cost_of(const op::Combine& op) {
  return {"combine", {op.out, with_rows(op.in, taken_rows(op.groups, op.in.rows))}};
}
Cost cost_of(const op::RouterUsage& op) { return {"router_usage", {op.routing.probabilities, op.routing.top_k}}; }

Cost cost_of(const op::GroupedMatmul& op) {
  return grouped_product_cost(op.transpose ? "grouped_forward" : "grouped_input_gradient", op.in, op.out,
                              op.weights.first, op.groups);
}
Cost cost_of(const op::GroupedQuantisedMatmul& op) {
  return grouped_product_cost(op.transpose ? "grouped_quantised_forward" : "grouped_quantised_input_gradient", op.in,
                              op.out, with_rows(op.weights.bands.codes, static_cast<double>(op.weight_rows())),
                              op.groups);
}
Cost cost_of(const op::GroupedGradient& op) {
  const Tensor read_and_written = with_rows(op.gradients.first, 2 * static_cast<double>(op.gradients.first.rows));
  return grouped_product_cost("grouped_weight_gradient", op.in, op.out_gradient, read_and_written, op.groups);
}
Cost cost_of(const op::GroupedDropout& op) {
  const double rows = taken_rows(op.groups, op.dropout.in.rows);
  return {"grouped_dropout", {with_rows(op.dropout.out, rows), with_rows(op.dropout.in, rows)}};
}

Cost cost_of(const op::ConvolutionForward& op) {
  const Tensor states = states_of(op.cache, op.convolution.sequences);
  return {"convolution_forward", {op.convolution.in, op.out, states, states}};
}

Cost cost_of(const op::ConvolutionBackward& op) {
  return {"convolution_backward",
          {op.convolution.in, op.out_gradient, op.out_gradient, op.out_gradient, op.in_gradient}};
}

Cost cost_of(const op::DeltaRuleForward& op) {
  const op::DeltaRule& rule = op.rule;
  const Tensor states = states_of(op.cache, rule.sequences);
  return {rule.decodes() && !op.cache.empty() ? "delta_rule_decode" : "delta_rule_forward",
          {rule.q, rule.k, rule.v, op.out, states, states, op.scratch, op.scratch},
          delta_rule_flops(rule)};
}

Cost cost_of(const op::DeltaRuleBackward& op) {
  const op::DeltaRule& rule = op.rule;
  return {
      "delta_rule_backward",
      {rule.q, rule.k, rule.v, op.out_gradient, op.q_gradient, op.k_gradient, op.v_gradient, op.scratch, op.scratch},
      2 * delta_rule_flops(rule)};
}

Cost cost_of(const op::AttentionForward& op) {
  const op::Attention& attention = op.attention;
  const bool decodes = attention.decodes();
  const Tensor keys = keys_read(attention);
  return {decodes ? "attention_decode" : "attention_forward",
          {attention.q, op.out, keys, keys},
          2 * attention_product_flops(attention)};
}

Cost cost_of(const op::AttentionBackward& op) {
  const Tensor keys = keys_read(op.attention);
  return {"attention_backward",
          {op.attention.q, keys, keys, op.out, op.out_gradient, op.q_gradient, op.k_gradient, op.v_gradient},
          4 * attention_product_flops(op.attention)};
}

Cost cost_of(const op::AdamW& op) {
  return {"adamw",
          {op.master, op.master, op.first_moment, op.first_moment, op.second_moment, op.second_moment, op.gradient,
           op.gradient, op.rounded}};
}

Cost cost_of(const op::AdamW8& op) {
  const op::AdamW& step = op.step;
  return {"adamw8",
          {step.master, step.master, op.moments.codes, op.moments.codes, step.gradient, step.gradient, step.rounded}};
}

}  // namespace preftune::inline backend
