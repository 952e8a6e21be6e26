#include "cases/job_checks.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <set>

#include "base/error.h"
#include "cases/builders.h"
#include "cases/delta_builders.h"

namespace preftune::cases {
namespace {

// A case has about this many values in a tensor, which the plain loops get through in milliseconds.
constexpr int64_t kValuesInCase = 1 << 17;
constexpr int64_t kMostRows = 67;
// For an operation on a flat array, whose length makes no difference.
constexpr int64_t kFlatValues = 20001;
// So many tokens take LoRA's larger tiles, and so many inputs take each of their warps round its loop.
constexpr int64_t kManyLoraTokens = 1024;
constexpr int64_t kNarrowLoraInput = 520;

// Never a single row, where a lone sum that happens to be near zero would have too tight a bound.
std::set<int64_t> row_counts(int64_t width) {
  const int64_t most = std::clamp<int64_t>(kValuesInCase / width | 1, 3, kMostRows);
  return {2, std::max<int64_t>(3, most / 3 | 1), most};
}

// The table's layout that takes a kernel down the same path as these tensors do.
Layout layout_like(std::initializer_list<Tensor> tensors) {
  Layout layout = Layout::kDense;
  for (const Tensor& tensor : tensors) {
    if (tensor.empty()) continue;
    const int64_t stride_bytes = tensor.contiguous() ? 0 : tensor.stride * size_of(tensor.dtype);
    if ((reinterpret_cast<uintptr_t>(tensor.data) | stride_bytes) % 16 != 0) return Layout::kMisaligned;
    if (!tensor.contiguous()) layout = Layout::kPadded;
  }
  return layout;
}

const char* when(bool holds, const char* label) { return holds ? label : ""; }

std::string type_label(const char* word, const Tensor& tensor, const Tensor& usual) {
  return tensor.dtype == usual.dtype ? "" : fmt::format("_{}_{}", word, name_of(tensor.dtype));
}

std::string norm_label(const NormVariant& variant) {
  return fmt::format("{}{}{}{}", when(variant.kind.layer_norm, "_centred"),
                     when(variant.kind.weight_offset != 0, "_offset"), when(variant.bias, "_bias"),
                     when(variant.frozen, "_frozen"));
}

std::string logits_label(float soft_cap, float scale) {
  return (soft_cap > 0 ? fmt::format("_cap{}", soft_cap) : "") + (scale != 1 ? fmt::format("_scale{}", scale) : "");
}

std::string divergence_label(const auto& op) {
  return fmt::format("_beta{}{}_teacher{}", op.beta, logits_label(op.student.soft_cap, op.student.scale),
                     logits_label(op.teacher.soft_cap, op.teacher.scale));
}

Distillation models_of(const auto& op) {
  return {op.beta,
          {.soft_cap = op.student.soft_cap, .scale = op.student.scale},
          {.soft_cap = op.teacher.soft_cap, .scale = op.teacher.scale}};
}

const char* activation_label(op::Activation activation) {
  if (activation == op::Activation::kClampedSwiglu) return "_clamped_swiglu";
  if (activation == op::Activation::kSigmoid) return "_sigmoid";
  return activation == op::Activation::kSilu ? "_silu" : activation == op::Activation::kGelu ? "_gelu" : "_gelu_tanh";
}

// The shape's rows in two groups with an empty one between them, and a group at each end that is left out.
GroupedShape some_groups(Shape shape) {
  const auto rows = static_cast<int32_t>(shape.rows);
  return {.label = "", .rows = {1, rows / 2, 0, rows - rows / 2, 1}, .n = shape.cols, .left_out = 1};
}

QuantisedPlace place_of(const op::QuantisedMatrix& weight) {
  return {weight.first_index % weight.global_cols, weight.global_cols};
}

std::string quantised_label(const op::QuantisedMatrix& weight) {
  return fmt::format("_from{}_of{}{}", place_of(weight).first_index, weight.global_cols, format_label(weight.format));
}

struct NamedTexts {
  const char* label;
  Texts texts;
};

// Texts that take the delta net's kernels down the same path as these do. The first has `longest` tokens, unless they
// are a decode step.
NamedTexts texts_like(const op::Sequences& sequences, int64_t rows, int32_t longest) {
  if (sequences.cache_rows.empty()) return {"packed", {packed_segments({{longest, 2, 3}, {1}})}};
  if (std::ssize(sequences.segments) == rows) return {"decode", decoded_texts(3)};
  return {"prefill", {{{0, longest, 0, longest}, {longest, 2, longest, 5}}, {2, 0}}};
}

}  // namespace

// Each operation needs an overload here, so none can be added without a check.
class JobChecks::Collector {
 public:
  Collector(JobChecks& checks, size_t kind) : checks_(checks), kind_(kind) {}

  void operator()(const op::Zero& op) const {
    const Tensor to = op.to.contiguous() ? flat_like(op.to) : op.to;
    by_rows("zero", "", to, layout_like({to}), zero);
  }
  void operator()(const op::Copy& op) const {
    if (op.to.empty()) return;
    if (op.to.dtype == DType::kInt32) return from_table("copy", DType::kInt32, {"1x37"});
    const Tensor to = op.to.contiguous() && op.from.contiguous() ? flat_like(op.to) : op.to;
    by_rows("copy", type_label("from", op.from, op.to), to, layout_like({op.to, op.from}),
            [&](Shape shape) { return copy(shape, op.from.dtype); });
  }
  void operator()(const op::Scale& op) const {
    const bool by_row = !op.row_scales.empty();
    const bool in_place = op.out.data == op.in.data;
    by_rows("scale",
            fmt::format("{}{}{}", when(by_row, "_by_row"), when(op.accumulate, "_add"), when(in_place, "_in_place")),
            op.out.rows == 1 ? flat_like(op.out) : op.out, layout_like({op.out, op.in}),
            [&](Shape shape) { return scale(shape, by_row, op.accumulate, in_place); });
  }
  void operator()(const op::RowDots& op) const { by_rows("row_dots", "", op.a, layout_like({op.a, op.b}), row_dots); }
  void operator()(const op::Dropout& op) const {
    by_rows("dropout", fmt::format("_rate{}{}", op.rate, when(op.accumulate, "_add")), op.out,
            layout_like({op.out, op.in}), [&](Shape shape) {
              return dropout(shape, op.rate, op.first_column, op.accumulate, op.out.data == op.in.data);
            });
  }
  void operator()(const op::Dequantize& op) const {
    if (op.out.empty()) return;
    by_rows("dequantize", quantised_label(op.weight), op.out, layout_like({op.out}),
            [&](Shape shape) { return dequantize(shape, place_of(op.weight), op.weight.format); });
  }
  void operator()(const op::Matmul& op) const { product(op, false); }
  // Each output comes from one row of the weight, so a few of those will do.
  void operator()(const op::QuantisedMatmul& op) const {
    if (op.out.empty() || op.in.empty()) return;
    for (const int64_t m : {3, 13, 29, 67}) {
      const Product p{m, std::min<int64_t>(op.out.cols, 19), op.in.cols};
      add("quantised_matmul", op.in.dtype, fmt::format("{}x{}x{}{}", p.m, p.n, p.k, quantised_label(op.weight)),
          layout_like({op.out, op.in}), quantised_matmul(op.in.dtype, p, place_of(op.weight), op.weight.format));
    }
  }
  void operator()(const op::AddBias& op) const {
    if (op.bounds.empty()) return by_rows("add_bias", "", op.out, layout_like({op.out}), add_bias);
    by_rows("add_bias", "_grouped", op.out, layout_like({op.out}),
            [](Shape shape) { return grouped_bias(shape.dtype, some_groups(shape)); });
  }
  void operator()(const op::SumRows& op) const {
    if (op.bounds.empty()) return by_rows("sum_rows", "", op.in, layout_like({op.in}), sum_rows);
    by_rows("sum_rows", "_grouped", op.in, layout_like({op.in}),
            [](Shape shape) { return grouped_sum_rows(shape.dtype, some_groups(shape)); });
  }
  void operator()(const op::GatherRows& op) const {
    by_rows("gather_rows", type_label("from", op.in, op.out), op.out, layout_like({op.out, op.in}),
            [&](Shape shape) { return gather_rows(shape, op.in.dtype, shape.rows, op.scale); });
  }
  void operator()(const op::ScatterAddRows& op) const {
    by_rows("scatter_add_rows", type_label("to", op.out, op.in) + when(!op.accumulate, "_overwrite"), op.in,
            layout_like({op.out, op.in}),
            [&](Shape shape) { return scatter_add_rows(shape, op.out.dtype, shape.rows, op.scale, op.accumulate); });
  }
  void operator()(const op::NormForward& op) const {
    const NormVariant variant{op.kind, !op.bias.empty()};
    const bool branch = !op.branch.empty();
    const bool in_place = op.sum.data == op.residual.data;
    by_rows("norm_forward", norm_label(variant) + when(!branch, "_no_branch") + when(in_place, "_in_place"), op.out,
            layout_like({op.out, op.sum, op.residual, op.branch}),
            [&](Shape shape) { return norm_forward(shape, branch, in_place, variant); });
  }
  void operator()(const op::NormBackward& op) const {
    const NormVariant variant{.kind = op.kind, .frozen = op.weight_gradient.empty()};
    const bool branch = !op.branch_gradient.empty();
    const bool in_place = op.branch_gradient.data == op.out_gradient.data;
    by_rows("norm_backward", norm_label(variant) + when(!branch, "_no_branch") + when(in_place, "_in_place"),
            op.out_gradient, layout_like({op.out_gradient, op.sum, op.residual_gradient}),
            [&](Shape shape) { return norm_backward(shape, branch, in_place, variant); });
  }
  void operator()(const op::HeadNormForward& op) const {
    const NormVariant variant{op.kind, !op.bias.empty()};
    by_rows("head_norm_forward", fmt::format("_by{}{}", op.weight.cols, norm_label(variant)), op.out,
            layout_like({op.out, op.in}),
            [&](Shape shape) { return head_norm_forward(shape, op.weight.cols, variant); });
  }
  void operator()(const op::HeadNormBackward& op) const {
    const NormVariant variant{.kind = op.kind, .frozen = op.weight_gradient.empty()};
    by_rows("head_norm_backward", fmt::format("_by{}{}", op.weight.cols, norm_label(variant)), op.in,
            layout_like({op.in_gradient, op.out_gradient, op.in}), [&](Shape shape) {
              return head_norm_backward(shape, op.weight.cols, op.in_gradient.data == op.out_gradient.data, variant);
            });
  }
  void operator()(const op::Rotary& op) const {
    by_rows("rotary", fmt::format("_d{}_first{}{}", op.head_size, op.table.cols, when(op.inverse, "_inverse")),
            op.heads, layout_like({op.heads}),
            [&](Shape shape) { return rotary(shape, op.head_size, static_cast<int>(op.table.cols), op.inverse); });
  }
  void operator()(const op::MergeSinks& op) const {
    by_rows("merge_sinks", fmt::format("_{}_heads", op.sinks.cols), op.out, layout_like({op.out}),
            [&](Shape shape) { return merge_sinks(shape, op.sinks.cols); });
  }
  void operator()(const op::SinkGradient& op) const {
    by_rows("sink_gradient", fmt::format("_{}_heads", op.gradient.cols), op.out_gradient,
            layout_like({op.out_gradient, op.merged.out}),
            [&](Shape shape) { return sink_gradient(shape, op.gradient.cols); });
  }
  void operator()(const op::ActivationForward& op) const {
    by_rows("activation_forward", std::string(activation_label(op.activation)) + when(op.up.empty(), "_ungated"),
            op.out, layout_like({op.out, op.gate, op.up}), [&](Shape shape) {
              return op.up.empty() ? ungated_forward(shape, op.activation)
                                   : activation_forward(shape, op.activation, 2, true);
            });
  }
  void operator()(const op::ActivationBackward& op) const {
    by_rows("activation_backward", std::string(activation_label(op.activation)) + when(op.up.empty(), "_ungated"),
            op.gate, layout_like({op.out_gradient, op.gate, op.up}), [&](Shape shape) {
              return op.up.empty() ? ungated_backward(shape, op.activation, true)
                                   : activation_backward(shape, op.activation, 2, true);
            });
  }
  void operator()(const op::AttentionForward& op) const {
    attention("attention_forward", op.attention, op.attention.decodes(), attention_forward);
  }
  void operator()(const op::AttentionBackward& op) const {
    attention("attention_backward", op.attention, false, attention_backward);
  }
  void operator()(const op::ConvolutionForward& op) const {
    const op::Convolution& c = op.convolution;
    convolution("convolution_forward", "", c, layout_like({op.out, c.in}),
                [&](const Texts& texts) { return convolution_forward(c.in.dtype, texts, c.in.cols, c.width); });
  }
  void operator()(const op::ConvolutionBackward& op) const {
    const op::Convolution& c = op.convolution;
    const bool frozen = op.weight_gradient.empty();
    convolution(
        "convolution_backward", when(frozen, "_frozen"), c, layout_like({op.in_gradient, op.out_gradient, c.in}),
        [&](const Texts& texts) { return convolution_backward(c.in.dtype, texts, c.in.cols, c.width, frozen); });
  }
  void operator()(const op::DeltaRuleForward& op) const {
    delta_rule("delta_rule_forward", op.rule, false, delta_rule_forward);
  }
  void operator()(const op::DeltaRuleBackward& op) const {
    delta_rule("delta_rule_backward", op.rule, op.log_rate_gradient.empty(), delta_rule_backward);
  }
  void operator()(const op::LogitStatistics& op) const {
    by_rows("logit_statistics", logits_label(op.soft_cap, op.scale), op.logits, layout_like({op.logits}),
            [&](Shape shape) {
              return logit_statistics(shape.rows, shape.cols, {.soft_cap = op.soft_cap, .scale = op.scale});
            });
  }
  void operator()(const op::LogitGradient& op) const {
    by_rows("logit_gradient", logits_label(op.soft_cap, op.scale), op.out, layout_like({op.out, op.logits}),
            [&](Shape shape) {
              return logit_gradient(shape, op.out.data == op.logits.data, {.soft_cap = op.soft_cap, .scale = op.scale});
            });
  }
  void operator()(const op::DivergenceStatistics& op) const {
    by_rows("divergence_statistics", divergence_label(op), op.student.logits,
            layout_like({op.student.logits, op.teacher.logits}),
            [&](Shape shape) { return divergence_statistics(shape.rows, shape.cols, models_of(op)); });
  }
  void operator()(const op::DivergenceGradient& op) const {
    by_rows("divergence_gradient", divergence_label(op), op.out,
            layout_like({op.out, op.student.logits, op.teacher.logits}), [&](Shape shape) {
              return divergence_gradient(shape, op.out.data == op.student.logits.data, models_of(op));
            });
  }
  void operator()(const op::SumSquares& op) const {
    by_rows("sum_squares", "", op.in.contiguous() ? flat_like(op.in) : op.in, layout_like({op.in}),
            [](Shape shape) { return sum_squares(shape.rows, shape.cols); });
  }
  void operator()(const op::AdamW& op) const { from_table("adamw", rounded_type(op), {"70001"}); }
  void operator()(const op::MomentScales&) const { from_table("moment_scales", kFp32, {"odd_columns"}); }
  void operator()(const op::AdamW8& op) const {
    from_table("adamw8", rounded_type(op.step),
               {"whole_blocks", "a_tensor_in_each_row", "aligned_columns", "odd_columns"});
  }
  void operator()(const op::SampleLogits& op) const {
    const bool thresholds = !op.thresholds.empty();
    sampling(
        "sample_logits", op.keys.empty() ? "_greedy" : when(thresholds, "_thresholds"), op.candidates,
        [&](LogitShape shape) { return op.keys.empty() ? sample_greedily(shape) : sample_logits(shape, thresholds); });
  }
  void operator()(const op::FilterThresholds& op) const {
    sampling("filter_thresholds", "", op.candidates,
             [](LogitShape shape) { return filter_thresholds(shape, {900, 0.5F}); });
  }
  void operator()(const op::PenalizeRepeats& op) const {
    sampling("penalize_repeats", "", {.logits = op.logits, .soft_cap = op.soft_cap}, penalize_repeats);
  }
  void operator()(const op::Route& op) const { routing("route", kFp32, "", op.routing, route); }
  void operator()(const op::RouteBackward& op) const {
    const bool balanced = !op.probability_gradients.empty();
    routing("route_backward", op.logit_gradients.dtype, when(balanced, "_balanced"), op.routing,
            [&](Mixture mixture) { return route_backward(op.logit_gradients.dtype, mixture, balanced); });
  }
  void operator()(const op::Combine& op) const {
    const int64_t top_k = op.slots.cols;
    const bool weighted = !op.weights.empty();
    const bool some = op.groups.count() + 1 < op.groups.offsets.cols;
    by_rows("combine", fmt::format("_top{}{}{}", top_k, when(weighted, "_weighted"), when(some, "_some_experts")),
            op.out, layout_like({op.out, op.in}), [&](Shape shape) {
              return combine(shape.dtype, {shape.rows, 2 * top_k + 2, top_k}, shape.cols, weighted, some);
            });
  }
  void operator()(const op::RouterUsage& op) const { routing("router_usage", kFp32, "", op.routing, router_usage); }
  // The groups of a large product share one weight, so a case of the table shows that each takes its own.
  void operator()(const op::GroupedMatmul& op) const {
    const DType stored = op.weights.first.dtype;
    if (stored != op.in.dtype) {
      return expanding_product(op.transpose ? "grouped_forward" : "grouped_input_gradient", op.out, op.in, op.transpose,
                               type_label("from", op.weights.first, op.in), [&](const GroupedShape& shape) {
                                 return grouped_matmul(op.in.dtype, shape, stored, op.transpose, op.accumulate);
                               });
    }
    product({op.out, op.in, op.weights.first, false, op.transpose, op.accumulate}, true);
    from_table("grouped_matmul", op.in.dtype, {op.transpose ? "nt_some_groups" : "nn_some_groups"});
  }
  void operator()(const op::GroupedQuantisedMatmul& op) const {
    const op::QuantisedMatrix& weight = op.weights.bands;
    expanding_product(
        op.transpose ? "grouped_quantised_forward" : "grouped_quantised_input_gradient", op.out, op.in, op.transpose,
        fmt::format("_of{}{}", weight.global_cols, format_label(weight.format)), [&](const GroupedShape& shape) {
          return grouped_quantised_matmul(op.in.dtype, shape, weight.format, op.transpose, weight.global_cols);
        });
  }
  void operator()(const op::GroupedGradient& op) const {
    product({op.gradients.first, op.out_gradient, op.in, true, false, true}, true);
    from_table("grouped_gradient", op.in.dtype, {"some_groups"});
  }
  void operator()(const op::GroupedDropout& op) const {
    from_table("grouped_dropout", op.dropout.in.dtype, {"few_rows", "several_tiles"});
  }
  void operator()(const op::CopyBlocks& op) const {
    if (!op.blocks.empty()) from_table("copy_blocks", op.blocks.front().to.dtype, {"3x150x24"});
  }
  // Few tokens and many take different kernels.
  void operator()(const op::LoraProject& op) const {
    const auto build = [&](const LoraShape& shape) { return lora_project(op.in.dtype, shape, true); };
    lora("lora_project", op.lora, 3, op.in.cols, build);
    if (op.in.rows >= kManyLoraTokens) lora("lora_project", op.lora, kManyLoraTokens + 3, kNarrowLoraInput, build);
  }
  void operator()(const op::LoraInputGradient& op) const {
    lora("lora_input_gradient", op.lora, 37, kNarrowLoraInput,
         [&](const LoraShape& shape) { return lora_input_gradient(op.in_gradient.dtype, shape); });
  }
  void operator()(const op::LoraGradients& op) const {
    lora("lora_gradients", op.lora, std::min<int64_t>(op.in.rows | 1, 531), 72,
         [&](const LoraShape& shape) { return lora_gradients(op.in.dtype, shape); });
  }

 private:
  static Tensor flat_like(const Tensor& tensor) {
    return Tensor::dense(nullptr, tensor.dtype, tensor.empty() ? 0 : 1, kFlatValues);
  }
  static DType rounded_type(const op::AdamW& op) { return op.rounded.empty() ? kFp32 : op.rounded.dtype; }

  void add(const char* operation, DType dtype, const std::string& label, Layout layout, Prepare prepare) const {
    const char* suffix = layout == Layout::kPadded ? "_padded" : when(layout == Layout::kMisaligned, "_misaligned");
    const std::string name = fmt::format("{}/{}/{}{}", operation, name_of(dtype), label, suffix);
    checks_.cases_.try_emplace({kind_, name}, Case{name, dtype, layout, std::move(prepare)});
  }

  void from_table(const char* operation, DType dtype, std::initializer_list<const char*> labels) const {
    for (const char* label : labels) {
      const std::string name = fmt::format("{}/{}/{}", operation, name_of(dtype), label);
      if (checks_.cases_.contains({kind_, name})) continue;
      const auto found = std::ranges::find(all_cases(), name, &Case::name);
      require(found != all_cases().end(), "the table has the cases that a check names");
      checks_.cases_.try_emplace({kind_, name}, *found);
    }
  }

  // For an operation on rows as wide as those of `like`.
  void by_rows(const char* operation, const std::string& variant, const Tensor& like, Layout layout,
               const std::function<Prepare(Shape)>& build) const {
    if (like.empty()) return;
    for (const int64_t rows : row_counts(like.cols))
      add(operation, like.dtype, fmt::format("{}x{}{}", rows, like.cols, variant), layout,
          build({like.dtype, rows, like.cols}));
  }

  void product(const op::Matmul& op, bool grouped) const {
    if (op.out.empty() || op.a.empty()) return;
    int64_t& most = checks_.most_tokens_[ProductShape(op, grouped)];
    most = std::max(most, op.a.rows);
    // The product's check uses these, and a fault in one must not be blamed on the product.
    const Tensor values = Tensor::dense(nullptr, op.out.dtype, 1, kFlatValues);
    checks_.add(op::Scale{.out = values, .in = values, .accumulate = true});
    checks_.add(op::RowDots{.a = values, .b = values});
  }

  // For experts whose weights a kernel expands. The weights are as wide as the job's, but have at most 80 rows. Groups
  // of few rows and of many take different kernels.
  void expanding_product(const char* operation, const Tensor& out, const Tensor& in, bool transpose,
                         const std::string& variant, const std::function<Prepare(const GroupedShape&)>& build) const {
    if (out.empty() || in.empty()) return;
    constexpr int64_t kMostWeightRows = 80;
    const int64_t n = transpose ? std::min(out.cols, kMostWeightRows) : out.cols;
    const int64_t k = transpose ? in.cols : std::min(in.cols, kMostWeightRows);
    for (const std::vector<int32_t>& rows : {std::vector{1, 0, 2}, {33, 3}}) {
      add(operation, in.dtype, fmt::format("{}x{}x{}{}", rows.front(), n, k, variant), layout_like({out, in}),
          build({"", rows, n, k}));
    }
  }

  // All the heads on short rows, and one group of them on rows that span several tiles.
  void attention(const char* operation, const op::Attention& op, bool decodes,
                 Prepare (*build)(DType, const AttentionShape&)) const {
    if (op.q.empty()) return;
    const auto heads = static_cast<int>(op.q.cols / op.head_size);
    for (const bool is_long : {false, true}) {
      const int window = std::min(op.window, is_long ? 75 : 11);  // A real one is longer than these rows.
      const AttentionShape shape{
          .segments = decodes ? (is_long ? decode_segments(1, 3, 611, 90) : decode_segments(2, 3, 19, 5))
                              : packed_segments(is_long ? std::vector<std::vector<int32_t>>{{67, 70, 9}}
                                                        : std::vector<std::vector<int32_t>>{{9, 5, 3}, {2}}),
          .head_size = op.head_size,
          .heads = is_long ? std::min({heads, op.group_size, decodes ? heads : 2}) : heads,
          .group_size = op.group_size,
          .head_offset = is_long ? 0 : op.head_offset,
          .window = window,
          .soft_cap = op.soft_cap,
          // Some models leave the scale to the norms of q and k. The case's own q and k have had no such norms.
          .sharpness = std::min(op.scale * std::sqrt(static_cast<float>(op.head_size)), 3.0F),
          .fused = op.pages.empty() && !decodes && op.q.stride == op.k.stride,
          .paged = !op.pages.empty()};
      std::string label = fmt::format("{}_{}x{}_groups_of{}", is_long ? "long" : "short", shape.heads, shape.head_size,
                                      shape.group_size);
      if (shape.head_offset > 0) label += fmt::format("_from{}", shape.head_offset);
      if (shape.paged) label += "_paged";
      if (window > 0) label += fmt::format("_window{}", window);
      add(decodes ? "attention_decode" : operation, op.q.dtype, label + logits_label(op.soft_cap, 1),
          layout_like({op.q, op.k, op.v}), build(op.q.dtype, shape));
    }
  }

  void convolution(const char* operation, const char* variant, const op::Convolution& op, Layout layout,
                   const std::function<Prepare(const Texts&)>& build) const {
    if (op.in.empty()) return;
    const auto [label, texts] = texts_like(op.sequences, op.in.rows, 30);
    add(operation, op.in.dtype, fmt::format("{}_{}x{}{}", label, op.in.cols, op.width, variant), layout, build(texts));
  }

  // All the heads on a few tokens, and a few groups of them on a text of two chunks.
  void delta_rule(const char* operation, const op::DeltaRule& op, bool frozen,
                  Prepare (*build)(DType, const DeltaShape&)) const {
    if (op.v.empty()) return;
    constexpr int64_t kLeastHeads = 4;  // A lone head's sum that happens to be near zero would have too tight a bound.
    const int64_t group_size = op.value_heads() / op.key_heads();
    for (const bool is_long : {false, true}) {
      const auto [label, texts] = texts_like(op.sequences, op.v.rows, is_long ? op::DeltaRule::kChunk + 5 : 2);
      const DeltaShape shape{.texts = texts,
                             .key_size = op.key_size,
                             .value_size = op.value_size,
                             .key_heads = is_long ? ceil_div(kLeastHeads, group_size) : op.key_heads(),
                             .group_size = group_size,
                             .frozen = frozen};
      add(operation, op.v.dtype,
          fmt::format("{}{}_{}x{}x{}_groups_of{}{}", label, texts.tokens(), shape.key_heads, shape.key_size,
                      shape.value_size, shape.group_size, when(frozen, "_frozen")),
          layout_like({op.q, op.k, op.v}), build(op.v.dtype, shape));
    }
  }

  void sampling(const char* operation, const std::string& variant, const op::Candidates& candidates,
                const std::function<Prepare(LogitShape)>& build) const {
    const bool shaped = !candidates.suppressed.empty() || candidates.soft_cap > 0 || candidates.scale != 1;
    by_rows(
        operation, variant + when(shaped, "_shaped"), candidates.logits, layout_like({candidates.logits}),
        [&](Shape shape) { return build({.rows = shape.rows, .cols = shape.cols, .shaped = shaped, .coarse = true}); });
  }

  // With the job's modules, rank and dropout, and at most so many inputs.
  void lora(const char* operation, const op::LoraInput& side, int64_t tokens, int64_t inputs,
            const std::function<Prepare(const LoraShape&)>& build) const {
    const LoraShape shape{tokens, std::min(inputs, side.a.cols), std::vector<int64_t>(side.modules(), 40), side.rank,
                          side.row_keys.empty() ? 0 : side.rate};
    add(operation, side.a.dtype,
        fmt::format("{}x{}_{}_of_rank{}{}", tokens, shape.inputs, side.modules(), side.rank,
                    when(shape.rate > 0, "_dropout")),
        Layout::kPadded, build(shape));
  }

  void routing(const char* operation, DType dtype, const char* variant, const op::Routing& routing,
               const std::function<Prepare(Mixture)>& build) const {
    if (routing.top_k.empty()) return;
    for (const int64_t tokens : {5, 37}) {
      const Mixture mixture{tokens, routing.probabilities.cols, routing.top_k.cols, Layout::kDense,
                            false,  routing.normalises};
      add(operation, dtype,
          fmt::format("{}x{}_of_{}{}{}", tokens, mixture.top_k, mixture.experts,
                      when(!mixture.normalises, "_unnormalised"), variant),
          Layout::kDense, build(mixture));
    }
  }

  JobChecks& checks_;
  size_t kind_;
};

void JobChecks::add(const Operation& operation) { std::visit(Collector(*this, operation.index()), operation); }

std::vector<Check> JobChecks::checks() const {
  std::vector<Check> all;
  all.reserve(cases_.size() + most_tokens_.size());
  for (const auto& [key, c] : cases_) all.push_back(check_of(c));
  for (const auto& [shape, tokens] : most_tokens_) all.push_back(check_of(shape, tokens));
  return all;
}

}  // namespace preftune::cases
