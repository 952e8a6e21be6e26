// For each operation, a function from sizes to operands. The table of cases and the timings both use these.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cases/cases.h"

namespace preftune::cases {

struct Product {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  bool fp32_out = false;
  bool bias = false;  // Not with `accumulate`.
};

struct NormVariant {
  op::NormKind kind;
  bool bias = false;
  bool frozen = false;  // The weight has no gradient.
  float mean = 0;       // Of the input.
};

// Where a box lies in a global quantised matrix.
struct QuantisedPlace {
  int64_t first_index = 0;
  int64_t global_cols = 0;
};

// With random codes and scales. With several `bands`, as in a stack, a row may start anywhere in a block, and no band
// starts after place.first_index.
op::QuantisedMatrix quantised_matrix(Operands& operands, WeightFormat format, int64_t rows, int64_t cols,
                                     QuantisedPlace place, int64_t bands = 1);
// How a case's name ends: "", "_double", "_int8" or "_mxfp4".
const char* format_label(WeightFormat format);
inline constexpr std::array kQuantisedFormats{WeightFormat::kNf4, WeightFormat::kNf4Double, WeightFormat::kInt8,
                                              WeightFormat::kMxfp4};

struct AttentionShape {
  std::vector<op::Segment> segments;
  int head_size = 64;
  int heads = 2;
  int group_size = 1;
  int head_offset = 0;
  int window = 0;
  float soft_cap = 0;
  float sharpness = 1;  // The deviation of a scaled score.
  bool fused = false;   // q, k and v are columns of one tensor, and so are their gradients.
  bool paged = false;   // The keys lie in pages that are out of order.
};

// Packs rows without a cache. Each is the length of a prompt, and then those of its followers.
std::vector<op::Segment> packed_segments(const std::vector<std::vector<int32_t>>& rows);
// One query for each sample of each prompt, with a cache.
std::vector<op::Segment> decode_segments(int32_t prompts, int32_t samples, int32_t prompt_keys, int32_t own_keys);

Prepare zero(Shape shape);
Prepare copy(Shape to, DType from);
Prepare scale(Shape shape, bool by_row, bool accumulate, bool in_place);
Prepare row_dots(Shape shape);
Prepare dropout(Shape shape, float rate, uint32_t first_column, bool accumulate, bool in_place);
Prepare dequantize(Shape out, QuantisedPlace place, WeightFormat format);
Prepare matmul(DType dtype, Product product);
// Of the product, only the extents count.
Prepare quantised_matmul(DType dtype, Product product, QuantisedPlace place, WeightFormat format);
Prepare add_bias(Shape out);
Prepare sum_rows(Shape in);
Prepare gather_rows(Shape out, DType in, int64_t in_rows, float scale);
Prepare scatter_add_rows(Shape in, DType out, int64_t out_rows, float scale, bool accumulate = true);
Prepare norm_forward(Shape shape, bool with_branch, bool in_place, NormVariant variant = {});
Prepare norm_backward(Shape shape, bool with_branch, bool in_place, NormVariant variant = {});
Prepare head_norm_forward(Shape shape, int64_t n, NormVariant variant);
Prepare head_norm_backward(Shape shape, int64_t n, bool in_place, NormVariant variant);
Prepare rotary(Shape heads, int head_size, int rotated, bool inverse);
Prepare merge_sinks(Shape out, int64_t heads, float deviation = 2);  // That of the log-sum-exp.
Prepare sink_gradient(Shape out, int64_t heads);
// When fused, gate and up are the halves of one tensor, which the backward pass overwrites.
Prepare activation_forward(Shape shape, op::Activation activation, float deviation, bool fused);
Prepare activation_backward(Shape shape, op::Activation activation, float deviation, bool fused);
Prepare ungated_forward(Shape shape, op::Activation activation);
Prepare ungated_backward(Shape shape, op::Activation activation, bool in_place);
Prepare attention_forward(DType dtype, const AttentionShape& shape);
Prepare attention_backward(DType dtype, const AttentionShape& shape);
// A logit is -infinity where its draw from the standard normal distribution is less than `masked_below`.
struct Logits {
  float mean = 0;
  float soft_cap = 0;
  float scale = 1;
  float masked_below = -100;
};

Prepare logit_statistics(int64_t tokens, int64_t share, Logits logits = {});
Prepare logit_gradient(Shape out, bool in_place, Logits logits = {});
// `deviation` is that of the logits after their scale.
struct Distillation {
  float beta = 0;
  Logits student;
  Logits teacher;
  float deviation = 1;
};

Prepare divergence_statistics(int64_t tokens, int64_t share, Distillation models);
Prepare divergence_gradient(Shape out, bool in_place, Distillation models);
Prepare sum_squares(int64_t rows, int64_t cols);
// With fp32 there is no rounded copy. `magnitude` is the size of a gradient.
Prepare adamw(DType rounded, int64_t count, float magnitude);
Prepare adamw8(DType rounded, int64_t count);

struct LogitShape {
  int64_t rows = 0;
  int64_t cols = 0;
  Layout layout = Layout::kDense;
  bool shaped = false;  // With a soft cap, a temperature and suppressed columns.
  bool coarse = false;  // Multiples of 1/4. Of a whole vocabulary, some other logit would lie on a threshold.
};

Prepare sample_greedily(LogitShape shape);
Prepare sample_logits(LogitShape shape, bool with_thresholds);
Prepare filter_thresholds(LogitShape shape, op::Filters filters);
Prepare penalize_repeats(LogitShape shape);

struct LoraShape {
  int64_t tokens = 0;
  int64_t inputs = 0;
  std::vector<int64_t> outputs;  // Of each module.
  int rank = 0;
  float rate = 0;  // Of dropout.
};

Prepare copy_blocks(DType dtype, int64_t count, int64_t rows, int64_t cols);
Prepare lora_project(DType dtype, const LoraShape& shape, bool with_copy);
Prepare lora_input_gradient(DType dtype, const LoraShape& shape);
Prepare lora_gradients(DType dtype, const LoraShape& shape);

struct Mixture {
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  Layout layout = Layout::kDense;
  bool ties = false;
  bool normalises = true;
};

Prepare route(Mixture mixture);
Prepare route_backward(DType dtype, Mixture mixture, bool balanced);
// With `some_experts`, the first expert and the last are left out.
Prepare combine(DType dtype, Mixture mixture, int64_t width, bool weighted, bool some_experts = false);
Prepare router_usage(Mixture mixture);

// The products of experts with weights [n, k].
struct GroupedShape {
  const char* label;
  std::vector<int32_t> rows;  // Of each group.
  int64_t n = 0;
  int64_t k = 0;
  Layout layout = Layout::kDense;
  int left_out = 0;  // Groups at each end.
};

// Without `transpose` the weights are [k, n].
Prepare grouped_matmul(DType dtype, const GroupedShape& shape, DType weights, bool transpose, bool accumulate);
// A weight with an even number of rows has two bands. `global_cols` is at least its width.
Prepare grouped_quantised_matmul(DType dtype, const GroupedShape& shape, WeightFormat format, bool transpose,
                                 int64_t global_cols);
Prepare grouped_gradient(DType dtype, const GroupedShape& shape);
// AddBias and SumRows with groups, on rows of n values.
Prepare grouped_bias(DType dtype, const GroupedShape& shape);
Prepare grouped_sum_rows(DType dtype, const GroupedShape& shape);
Prepare grouped_dropout(DType dtype, const GroupedShape& shape, float rate, bool accumulate);

}  // namespace preftune::cases
