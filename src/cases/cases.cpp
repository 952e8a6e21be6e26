#include "cases/cases.h"

#include <fmt/format.h>

#include <array>

#include "cases/builders.h"
#include "cases/plain.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

using enum Layout;

struct Size {
  int64_t rows;
  int64_t cols;
  Layout layout;
};

// For the operations that work row by row.
constexpr std::array<Size, 11> kSizes{{{0, 8, kDense},
                                       {3, 0, kPadded},
                                       {1, 1, kDense},
                                       {5, 7, kDense},
                                       {33, 64, kDense},
                                       {9, 65, kPadded},
                                       {7, 136, kPadded},
                                       {6, 128, kMisaligned},
                                       {259, 37, kMisaligned},
                                       {70, 576, kDense},
                                       {3, 8209, kPadded}}};

constexpr NormVariant kLayerNorm{.kind = {.layer_norm = true}, .bias = true, .mean = 2};
constexpr NormVariant kFrozenLayerNorm{.kind = {true, 0.5F}, .frozen = true, .mean = -1};
constexpr NormVariant kOffsetNorm{.kind = {.weight_offset = 1}, .bias = true};

std::string label_of(Size size) {
  constexpr std::array kSuffixes{"", "_padded", "_misaligned"};
  return fmt::format("{}x{}{}", size.rows, size.cols, kSuffixes.at(static_cast<size_t>(size.layout)));
}

void add_row_cases(const Table& table, Size size) {
  const DType dtype = table.dtype;
  const Shape shape{dtype, size.rows, size.cols};
  const Shape wide{kFp32, size.rows, size.cols};
  const auto add = [&](const char* operation, const std::string& variant, Prepare prepare) {
    table.add(operation, label_of(size) + variant, size.layout, std::move(prepare));
  };

  add("zero", "", zero(shape));
  for (const DType from : {kFp32, DType::kBf16, DType::kFp16}) {
    add("copy", fmt::format("_from_{}", name_of(from)), copy(shape, from));
  }
  add("scale", "", scale(shape, false, false, false));
  add("scale", "_add", scale(shape, false, true, false));
  add("scale", "_by_row_in_place", scale(shape, true, false, true));
  add("scale", "_by_row_add", scale(shape, true, true, false));
  add("row_dots", "", row_dots(shape));
  add("dropout", "", dropout(shape, 0.1F, 0, false, false));
  add("dropout", "_in_place", dropout(shape, 0.75F, 1001, false, true));
  add("dropout", "_add", dropout(shape, 0.3F, 7, true, false));
  add("dequantize", "", dequantize(shape, {0, size.cols}, WeightFormat::kNf4));
  add("dequantize", "_double", dequantize(shape, {0, size.cols}, WeightFormat::kNf4Double));
  add("dequantize", "_part", dequantize(shape, {101, size.cols + 45}, WeightFormat::kNf4));
  add("dequantize", "_part_double", dequantize(shape, {16347, 2 * size.cols + 45}, WeightFormat::kNf4Double));
  add("dequantize", "_int8", dequantize(shape, {0, size.cols}, WeightFormat::kInt8));
  add("dequantize", "_mxfp4", dequantize(shape, {24, size.cols + 40}, WeightFormat::kMxfp4));
  add("add_bias", "", add_bias(shape));
  add("sum_rows", "", sum_rows(shape));
  add("gather_rows", "", gather_rows(shape, dtype, 11, 1));
  add("scatter_add_rows", "", scatter_add_rows(shape, dtype, 11, 1.7F));
  add("scatter_add_rows", "_overwrite", scatter_add_rows(shape, dtype, 11, 1, /*accumulate=*/false));
  if (dtype != kFp32) {
    add("gather_rows", "_to_fp32", gather_rows(wide, dtype, 11, 1.7F));
    add("scatter_add_rows", "_to_fp32", scatter_add_rows(shape, kFp32, 11, 1));
    add("scatter_add_rows", "_from_fp32", scatter_add_rows(wide, dtype, 11, 0.3F));
  }
  if (size.cols > 0) {  // A mean of nothing has no value.
    add("norm_forward", "", norm_forward(shape, true, false));
    add("norm_forward", "_in_place", norm_forward(shape, true, true));
    add("norm_forward", "_no_branch", norm_forward(shape, false, size.rows % 2 == 0));
    add("norm_backward", "", norm_backward(shape, true, false));
    add("norm_backward", "_in_place", norm_backward(shape, true, true));
    add("norm_backward", "_no_branch", norm_backward(shape, false, false));
    add("norm_forward", "_offset", norm_forward(shape, true, false, kOffsetNorm));
    add("norm_backward", "_offset", norm_backward(shape, true, false, kOffsetNorm));
    add("norm_backward", "_frozen", norm_backward(shape, true, true, {.frozen = true}));
  }
  if (size.cols > 1) {  // One value less its mean is zero.
    add("norm_forward", "_centred", norm_forward(shape, true, true, kLayerNorm));
    add("norm_backward", "_centred", norm_backward(shape, true, true, kLayerNorm));
    add("norm_backward", "_centred_frozen", norm_backward(shape, false, false, kFrozenLayerNorm));
  }
  if (size.rows > 1) {  // A lone gradient may be where the cap is flat, and has few digits there.
    add("logit_gradient", "_soft_cap", logit_gradient(shape, dtype == kFp32, {.soft_cap = 4}));
  }
  add("activation_forward", "_ungated", ungated_forward(shape, op::Activation::kSilu));
  add("activation_backward", "_ungated_in_place", ungated_backward(shape, op::Activation::kSilu, true));
  add("activation_forward", "_fused", activation_forward(shape, op::Activation::kSilu, 2, true));
  add("activation_backward", "_in_place", activation_backward(shape, op::Activation::kSilu, 2, true));
  add("activation_forward", "_clamped", activation_forward(shape, op::Activation::kClampedSwiglu, 2, true));
  add("activation_backward", "_clamped", activation_backward(shape, op::Activation::kClampedSwiglu, 2, true));
  add("logit_gradient", "", logit_gradient(shape, false));
  add("logit_gradient", "_scaled", logit_gradient(shape, false, {.scale = 0.7F}));
  if (dtype == kFp32) {
    add("logit_gradient", "_in_place", logit_gradient(shape, true));
    add("logit_statistics", "", logit_statistics(size.rows, size.cols));
    add("logit_statistics", "_scaled", logit_statistics(size.rows, size.cols, {.scale = 1.3F}));
    add("logit_statistics", "_masked", logit_statistics(size.rows, size.cols, {.masked_below = 0.5F}));
    add("logit_statistics", "_soft_cap", logit_statistics(size.rows, size.cols, {.soft_cap = 4}));
    add("sum_squares", "", sum_squares(size.rows, size.cols));
  }
}

// What the common sizes leave out: variants, extreme values and long sums.
void add_special_cases(const Table& table) {
  const DType dtype = table.dtype;
  for (const auto& [name, activation] : {std::pair{"silu", op::Activation::kSilu},
                                         {"gelu", op::Activation::kGelu},
                                         {"sigmoid", op::Activation::kSigmoid},
                                         {"gelu_tanh", op::Activation::kGeluTanh}}) {
    for (const float deviation : {2.0F, 100.0F}) {
      const std::string label = fmt::format("{}_deviation{}", name, deviation);
      table.add("activation_forward", label, kPadded,
                activation_forward({dtype, 13, 75}, activation, deviation, false));
      table.add("activation_backward", label, kPadded,
                activation_backward({dtype, 13, 75}, activation, deviation, false));
    }
    const std::string label = fmt::format("{}_ungated", name);
    table.add("activation_forward", label, kPadded, ungated_forward({dtype, 13, 75}, activation));
    table.add("activation_backward", label, kPadded, ungated_backward({dtype, 13, 75}, activation, false));
  }
  table.add("activation_forward", "clamped_deviation100", kPadded,
            activation_forward({dtype, 13, 75}, op::Activation::kClampedSwiglu, 100, false));
  table.add("activation_backward", "clamped_deviation100", kPadded,
            activation_backward({dtype, 13, 75}, op::Activation::kClampedSwiglu, 100, false));

  table.add("rotary", "no_tokens", kDense, rotary({dtype, 0, 64}, 64, 64, false));
  table.add("rotary", "no_heads", kPadded, rotary({dtype, 3, 0}, 64, 64, false));
  table.add("rotary", "d2", kDense, rotary({dtype, 1, 2}, 2, 2, false));
  table.add("rotary", "d64", kDense, rotary({dtype, 67, 768}, 64, 64, false));
  table.add("rotary", "d64_inverse_misaligned", kMisaligned, rotary({dtype, 9, 192}, 64, 64, true));
  table.add("rotary", "d24_first6", kPadded, rotary({dtype, 5, 72}, 24, 6, false));
  table.add("rotary", "d80_first32_inverse", kPadded, rotary({dtype, 33, 160}, 80, 32, true));
  table.add("rotary", "d256", kPadded, rotary({dtype, 4, 768}, 256, 256, false));

  for (const int64_t count : {0, 1, 7, 1024, 70001}) {
    table.add("adamw", fmt::format("{}", count), kDense, adamw(dtype, count, 1));
  }
  table.add("adamw", "1029_misaligned", kMisaligned, adamw(dtype, 1029, 1));
  table.add("adamw", "near_epsilon", kDense, adamw(dtype, 300, 1e-8F));
  table.add("adamw", "zero_gradient", kDense, adamw(dtype, 300, 0));
  table.add("gather_rows", "empty_table", kDense, gather_rows({dtype, 5, 24}, dtype, 0, 1));
  table.add("logit_gradient", "large_logits", kDense, logit_gradient({dtype, 4, 1001}, false, {.mean = 200}));
  table.add("logit_gradient", "soft_cap30", kDense, logit_gradient({dtype, 4, 1001}, false, {.soft_cap = 30}));
  table.add("logit_gradient", "soft_cap_scaled", kDense, logit_gradient({dtype, 4, 1001}, false, {0, 4, 1.3F}));
  table.add("logit_gradient", "masked", kDense, logit_gradient({dtype, 4, 1001}, false, {.masked_below = 0}));
  table.add("dropout", "rate0", kPadded, dropout({dtype, 9, 65}, 0, 0, false, false));
  table.add("scale", "add_in_place", kPadded, scale({dtype, 9, 65}, true, true, true));
  table.add("norm_forward", "large_mean", kDense,
            norm_forward({dtype, 9, 200}, false, false, {.kind = {true}, .mean = 10}));
  if (dtype != kFp32) return;

  table.add("logit_statistics", "large_logits_soft_cap30", kDense, logit_statistics(4, 1001, {200, 30}));
  table.add("logit_statistics", "negative_logits_soft_cap30", kDense, logit_statistics(4, 1001, {-20, 30}));
  table.add("logit_statistics", "large_logits", kDense, logit_statistics(4, 1001, {.mean = 200}));
  table.add("logit_statistics", "negative_logits", kDense, logit_statistics(4, 1001, {.mean = -200}));
  table.add("logit_statistics", "3x49152", kDense, logit_statistics(3, 49152));
  table.add("logit_statistics", "soft_cap_scaled", kDense, logit_statistics(4, 3001, {0, 4, 1.3F}));
  table.add("logit_statistics", "nearly_all_masked", kDense, logit_statistics(9, 3001, {.masked_below = 3.2F}));
  table.add("sum_squares", "1x1200001", kDense, sum_squares(1, 1200001));
}

void add_dequantize_cases(const Table& table) {
  const auto add = [&](const std::string& label, Size size, QuantisedPlace place) {
    const Shape out{table.dtype, size.rows, size.cols};
    for (const WeightFormat format : kQuantisedFormats)
      table.add("dequantize", label + format_label(format), size.layout, dequantize(out, place, format));
  };
  add("every_phase", {64, 200, kDense}, {0, 257});
  add("half_blocks", {40, 288, kDense}, {288, 576});
  add("whole_blocks_of_a_wider_matrix", {19, 1088, kPadded}, {3 * 2176 + 1088, 2176});
  add("long_rows", {2, 40000, kDense}, {40000, 40000});
  add("beyond_32_bits", {3, 131, kPadded}, {(int64_t{1} << 32) - 200, 150});
}

void add_head_norm_cases(const Table& table) {
  for (const auto& [size, n] : {std::pair<Size, int64_t>{{0, 128, kDense}, 64},
                                {{3, 0, kPadded}, 64},
                                {{1, 7, kDense}, 7},
                                {{5, 72, kMisaligned}, 24},
                                {{9, 195, kPadded}, 65},
                                {{33, 256, kDense}, 64},
                                {{259, 160, kPadded}, 80},
                                {{6, 384, kMisaligned}, 128},
                                {{7, 512, kPadded}, 256},
                                {{70, 576, kDense}, 576},
                                {{3, 8209, kPadded}, 8209}}) {
    const Shape shape{table.dtype, size.rows, size.cols};
    for (const auto& [name, variant] : {std::pair{"", NormVariant{}},
                                        {"_offset", kOffsetNorm},
                                        {"_centred", kLayerNorm},
                                        {"_centred_frozen", kFrozenLayerNorm}}) {
      const std::string label = fmt::format("{}_by{}{}", label_of(size), n, name);
      const bool in_place = variant.bias;
      table.add("head_norm_forward", label, size.layout, head_norm_forward(shape, n, variant));
      table.add("head_norm_backward", label + (in_place ? "_in_place" : ""), size.layout,
                head_norm_backward(shape, n, in_place, variant));
    }
  }
}

void add_matmul_cases(const Table& table) {
  struct Extents {
    int64_t m, n, k;
    Layout layout;
  };
  for (const auto [m, n, k, layout] : {Extents{0, 8, 8, kDense},
                                       {8, 0, 8, kPadded},
                                       {5, 9, 0, kPadded},
                                       {1, 1, 1, kDense},
                                       {1, 40, 72, kPadded},
                                       {37, 1, 24, kMisaligned},
                                       {7, 5, 3, kDense},
                                       {64, 64, 64, kDense},
                                       {65, 129, 33, kPadded},
                                       {33, 48, 64, kMisaligned},
                                       {9, 17, 1543, kDense}}) {
    const auto add = [&, layout = layout](const char* form, Product p) {
      table.add("matmul", fmt::format("{}_{}x{}", form, p.m, label_of({p.n, p.k, layout})), layout,
                matmul(table.dtype, p));
    };
    add("nt", {m, n, k, false, true, false, false});
    add("nn", {m, n, k, false, false, false, false});
    add("nn_add", {m, n, k, false, false, true, false});
    add("tn_add_to_fp32", {m, n, k, true, false, true, true});
    add("tt", {m, n, k, true, true, false, false});
    add("nt_bias", {m, n, k, false, true, false, false, true});
    if (table.dtype != kFp32) add("nt_to_fp32", {m, n, k, false, true, false, true});
  }
}

void add_attention_cases(const Table& table) {
  const auto forward = [&](const char* label, Layout layout, const AttentionShape& shape) {
    table.add("attention_forward", label, layout, attention_forward(table.dtype, shape), shape.head_size);
  };
  const auto both = [&](const char* label, Layout layout, const AttentionShape& shape) {
    forward(label, layout, shape);
    table.add("attention_backward", label, layout, attention_backward(table.dtype, shape), shape.head_size);
  };
  const auto pair = packed_segments({{37, 30, 5}});
  const auto long_pair = packed_segments({{70, 67, 33}});

  both("no_tokens", kDense, {});
  both("no_heads", kPadded, {.segments = pair, .heads = 0});
  both("d16", kDense, {.segments = long_pair, .head_size = 16, .heads = 4, .group_size = 2});
  both("d16_long", kDense, {.segments = packed_segments({{261, 131}}), .head_size = 16, .heads = 1});
  both("d24_misaligned", kMisaligned, {.segments = pair, .head_size = 24, .heads = 3, .group_size = 3});
  both("d64", kDense, {.segments = packed_segments({{129}}), .heads = 1});
  both("d64_whole_tiles", kDense, {.segments = packed_segments({{64, 64}}), .heads = 1});
  both("d64_followers", kPadded, {.segments = packed_segments({{9}, {17, 3}, {65, 16, 7}, {5, 33, 1, 18}})});
  both("d64_one_token", kPadded, {.segments = packed_segments({{1}, {1, 1, 1}, {1, 6}, {7, 1}, {1}})});
  both("d64_fused_groups", kDense, {.segments = pair, .heads = 6, .group_size = 3, .fused = true});
  both("d64_head_offset", kPadded, {.segments = pair, .heads = 5, .group_size = 3, .head_offset = 2});
  both("d64_misaligned", kMisaligned, {.segments = pair, .group_size = 2});
  both("d64_window", kDense, {.segments = long_pair, .window = 40});
  both("d64_window2", kPadded, {.segments = long_pair, .heads = 1, .window = 2});
  both("d64_window_long", kDense, {.segments = packed_segments({{150, 140}}), .heads = 1, .window = 65});
  both("d64_soft_cap", kDense, {.segments = pair, .soft_cap = 1.5F, .sharpness = 2});
  both("d64_sharp", kDense, {.segments = long_pair, .heads = 1, .sharpness = 3});
  both("d80", kPadded, {.segments = pair, .head_size = 80});
  both("d96", kDense, {.segments = pair, .head_size = 96, .group_size = 4, .head_offset = 1});
  both("d128", kDense, {.segments = long_pair, .head_size = 128, .group_size = 2, .fused = true});
  both("d256", kPadded, {.segments = long_pair, .head_size = 256, .heads = 1});
  both("d256_window_soft_cap", kDense,
       {.segments = pair, .head_size = 256, .group_size = 2, .window = 20, .soft_cap = 50});
  both("d512", kPadded, {.segments = pair, .head_size = 512, .group_size = 2});

  // With a cache, keys lie anywhere: two answers decode after one prompt, and a third row has no prefix.
  const std::vector<op::Segment> decode{{0, 1, 90, 1, 3, 70}, {1, 1, 100, 66, 3, 70}, {2, 1, 170, 131}};
  const std::vector<op::Segment> chunks{{0, 35, 60, 100, 5, 41}, {35, 66, 165, 73}};
  forward("d64_window1", kDense, {.segments = pair, .window = 1});
  forward("d64_cache_decode", kDense, {.segments = decode, .heads = 4, .group_size = 2});
  forward("d128_cache_decode_window", kPadded, {.segments = decode, .head_size = 128, .window = 68});
  forward("d64_cache_chunks", kPadded, {.segments = chunks});
  forward("d64_paged_chunks", kPadded, {.segments = chunks, .paged = true});
  forward("d128_paged_chunks", kDense, {.segments = chunks, .head_size = 128, .heads = 1, .paged = true});
  forward("d24_paged_chunks_window", kMisaligned, {.segments = chunks, .head_size = 24, .window = 80, .paged = true});
  forward("d24_cache_chunks_window", kMisaligned, {.segments = chunks, .head_size = 24, .window = 80, .soft_cap = 5});
}

std::vector<Case> make_cases() {
  std::vector<Case> cases;
  for (const DType dtype : {kFp32, DType::kBf16, DType::kFp16}) {
    const Table table{cases, dtype};
    for (const Size size : kSizes) add_row_cases(table, size);
    add_special_cases(table);
    add_dequantize_cases(table);
    add_head_norm_cases(table);
    add_matmul_cases(table);
    add_attention_cases(table);
    add_decode_cases(table);
    add_delta_cases(table);
    add_divergence_cases(table);
    add_expert_cases(table);
    add_lora_cases(table);
    add_moment_cases(table);
    add_sampling_cases(table);
    add_sink_cases(table);
  }
  const Table integers{cases, DType::kInt32};
  integers.add("zero", "5x37_misaligned", kMisaligned, zero({DType::kInt32, 5, 37}));
  integers.add("copy", "1x37", kDense, copy({DType::kInt32, 1, 37}, DType::kInt32));
  return cases;
}

}  // namespace

bool Case::runs_on(const DeviceInfo& device) const {
  return (device.gpu || !gpu_only) && (dtype != DType::kBf16 || device.runs_bf16) &&
         head_size <= device.max_head_size && head_size % device.head_size_step == 0;
}

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases = make_cases();
  return cases;
}

void run(Backend& backend, const Operation& operation) {
  std::visit([&](const auto& op) { backend.run(op); }, operation);
}

Result run_case(const Case& c, Backend& backend) {
  Operands operands(backend, c.layout);
  run(backend, c.prepare(operands));
  return operands.download();
}

Result run_plain(const Case& c) {
  PlainBackend backend;
  return run_case(c, backend);
}

}  // namespace preftune::cases
