#include "cases/builders.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "base/random.h"
#include "tensor/nf4.h"

namespace preftune::cases {
namespace {

Operands::Values normal(float mean, float deviation) {
  return [=](float draw) { return mean + deviation * draw; };
}

Operands::Values values_of(Logits logits) {
  return [=](float draw) { return draw < logits.masked_below ? -INFINITY : logits.mean + 3 * draw; };
}

// Values in `range`. The first is the largest and the second the smallest.
std::vector<int32_t> random_integers(int64_t count, Range range) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = range.begin + RandomStream(1).bits(i) % range.size();
  if (count > 0) values[0] = range.end - 1;
  if (count > 1) values[1] = range.begin;
  return values;
}

Shape as_fp32(Shape shape) { return {kFp32, shape.rows, shape.cols}; }

constexpr float kNormEpsilon = 0.01F;
// Many inputs lie beyond this limit, and in 16 bits some lie on it.
constexpr op::SwigluClamp kClamp{.alpha = 1.702F, .limit = 1.5F};

Tensor norm_weight(Operands& operands, int64_t n) { return operands.input("weight", {kFp32, 1, n}, normal(1, 0.5F)); }

Tensor norm_bias(Operands& operands, int64_t n, NormVariant variant) {
  return variant.bias ? operands.input("bias", {kFp32, 1, n}) : Tensor{};
}

Tensor norm_weight_gradient(Operands& operands, int64_t n, NormVariant variant) {
  return variant.frozen ? Tensor{} : operands.updated("weight_gradient", {kFp32, 1, n});
}

// An input that the operation overwrites if it runs in place.
Tensor source(Operands& operands, const char* name, Shape shape, bool in_place, const Operands::Values& values = {}) {
  return operands.updated(name, shape, in_place ? Accuracy::kFp32 : Accuracy::kExact, values);
}

Tensor destination(Operands& operands, Shape shape, bool accumulate) {
  return accumulate ? operands.updated("out", shape) : operands.output("out", shape);
}

op::NormForward make_norm(Operands& operands, Shape shape, bool with_branch, bool in_place, NormVariant variant) {
  op::NormForward op{.out = operands.output("out", shape),
                     .rstd = operands.output("inverse_scale", {kFp32, 1, shape.rows}),
                     .residual = source(operands, "residual", as_fp32(shape), in_place, normal(variant.mean, 1)),
                     .weight = norm_weight(operands, shape.cols),
                     .epsilon = kNormEpsilon,
                     .bias = norm_bias(operands, shape.cols, variant),
                     .kind = variant.kind};
  op.sum = in_place ? op.residual : operands.output("sum", as_fp32(shape));
  if (with_branch) op.branch = operands.input("branch", shape);
  return op;
}

std::pair<Tensor, Tensor> gate_and_up(Operands& operands, Shape shape, float deviation, bool fused, Accuracy accuracy) {
  if (!fused) return {operands.input("gate", shape, normal(0, deviation)), operands.input("up", shape)};
  const Tensor both =
      operands.updated("gate_up", {shape.dtype, shape.rows, 2 * shape.cols}, accuracy, normal(0, deviation));
  return {both.slice_cols({0, shape.cols}), both.slice_cols({shape.cols, 2 * shape.cols})};
}

// Three tensors for q, k and v, or for their gradients.
std::array<Tensor, 3> make_triple(DType dtype, const AttentionShape& shape, const std::array<const char*, 4>& names,
                                  const std::function<Tensor(const char*, Shape)>& make) {
  int32_t tokens = 0;
  int32_t keys = 0;
  for (const op::Segment& segment : shape.segments) {
    tokens += segment.query_count;
    keys = std::max({keys, segment.key_begin + segment.key_count, segment.prefix_begin + segment.prefix_count});
  }
  if (shape.paged) keys = static_cast<int32_t>(round_up(keys, op::kPageTokens));
  const int64_t q = shape.heads * shape.head_size;
  const int64_t kv = q == 0 ? 0 : ceil_div(shape.heads + shape.head_offset, shape.group_size) * shape.head_size;
  if (!shape.fused) {
    return {make(names[0], {dtype, tokens, q}), make(names[1], {dtype, keys, kv}), make(names[2], {dtype, keys, kv})};
  }
  const Tensor all = make(names[3], {dtype, tokens, q + 2 * kv});
  return {all.slice_cols({0, q}), all.slice_cols({q, q + kv}), all.slice_cols({q + kv, q + 2 * kv})};
}

op::AttentionForward make_attention(Operands& operands, DType dtype, const AttentionShape& shape) {
  const auto [q, k, v] = make_triple(dtype, shape, {"q", "k", "v", "qkv"},
                                     [&](const char* name, Shape part) { return operands.input(name, part); });
  std::vector<int32_t> words(shape.segments.size() * sizeof(op::Segment) / sizeof(int32_t));
  if (!words.empty()) std::memcpy(words.data(), shape.segments.data(), words.size() * sizeof(int32_t));
  std::vector<int32_t> pages(k.rows / op::kPageTokens);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::ranges::rotate(pages, pages.begin() + std::ssize(pages) / 3);
  return {operands.output("out", {dtype, q.rows, q.cols}, Accuracy::kRoundedTerms),
          operands.output("log_sum_exp", {kFp32, shape.heads, q.rows}),
          {q, k, v, operands.keep(shape.segments), operands.integers("segments", words), shape.head_size,
           shape.group_size, shape.head_offset, shape.sharpness / std::sqrt(static_cast<float>(shape.head_size)),
           shape.soft_cap, shape.window, shape.paged ? operands.integers("pages", pages) : Tensor{}}};
}

}  // namespace

op::QuantisedMatrix quantised_matrix(Operands& operands, WeightFormat format, int64_t rows, int64_t cols,
                                     QuantisedPlace place, int64_t bands) {
  const int64_t size = block_size(format);
  int64_t blocks = 0;
  for (int64_t row = 0; row < rows && cols > 0; ++row) {
    const int64_t phase = bands > 1 ? size - 1 : (place.first_index + row * place.global_cols) % size;
    blocks = std::max(blocks, ceil_div(phase + cols, size));
  }
  op::QuantisedMatrix matrix{.format = format,
                             .codes = operands.random_bits("codes", rows, code_columns(format, cols)),
                             .first_index = place.first_index,
                             .global_cols = place.global_cols};
  if (format == WeightFormat::kInt8) {
    matrix.scales = operands.input("scales", {kFp32, rows, 1}, normal(0, 1.0F / 127));
  } else if (format == WeightFormat::kNf4) {
    matrix.scales = operands.input("scales", {kFp32, rows, blocks});
  } else {
    matrix.scales = operands.random_bits("scales", rows, ceil_div(blocks, 4));
    matrix.scale_codes =
        operands.input("scale_codes", {kFp32, 1, 256}, normal(0, 1 / std::ranges::max(code_values(format))));
  }
  if (format == WeightFormat::kNf4Double) {
    const int64_t end = place.first_index + rows / bands * place.global_cols;
    matrix.scale_table = operands.input("scale_table", {kFp32, bands, 1 + ceil_div(end, kNf4Block * kNf4ScaleBlock)});
  }
  return matrix;
}

const char* format_label(WeightFormat format) {
  if (format == WeightFormat::kMxfp4) return "_mxfp4";
  return format == WeightFormat::kInt8 ? "_int8" : format == WeightFormat::kNf4Double ? "_double" : "";
}

std::vector<op::Segment> packed_segments(const std::vector<std::vector<int32_t>>& rows) {
  std::vector<op::Segment> segments;
  int32_t next = 0;
  for (const std::vector<int32_t>& lengths : rows) {
    const int32_t prompt = next;
    segments.push_back({next, lengths[0], next, lengths[0], 0, 0, static_cast<int32_t>(lengths.size()) - 1});
    next += lengths[0];
    for (size_t i = 1; i < lengths.size(); next += lengths[i++]) {
      segments.push_back({next, lengths[i], next, lengths[i], prompt, lengths[0], 0});
    }
  }
  return segments;
}

std::vector<op::Segment> decode_segments(int32_t prompts, int32_t samples, int32_t prompt_keys, int32_t own_keys) {
  std::vector<op::Segment> segments;
  segments.reserve(prompts * samples);
  for (int32_t row = 0; row < prompts * samples; ++row) {
    segments.push_back(
        {row, 1, prompts * prompt_keys + row * own_keys, own_keys, row / samples * prompt_keys, prompt_keys});
  }
  return segments;
}

Prepare zero(Shape shape) {
  return [=](Operands& operands) { return op::Zero{operands.output("to", shape, Accuracy::kExact)}; };
}

Prepare copy(Shape to, DType from) {
  // Sizes from far below to far above the range of fp16.
  const auto values = [](float draw) { return std::sin(1000 * draw) * std::exp(8 * draw); };
  return [=](Operands& operands) {
    return op::Copy{operands.output("to", to, Accuracy::kExact),
                    from == DType::kInt32 ? operands.integers("from", random_integers(to.cols, {-9, 1 << 30}))
                                          : operands.input("from", {from, to.rows, to.cols}, values)};
  };
}

Prepare scale(Shape shape, bool by_row, bool accumulate, bool in_place) {
  return [=](Operands& operands) {
    const Tensor in = source(operands, "in", shape, in_place);
    return op::Scale{in_place ? in : destination(operands, shape, accumulate), in, -1.7F, accumulate,
                     by_row ? operands.input("row_scales", {kFp32, 1, shape.rows}) : Tensor{}};
  };
}

Prepare row_dots(Shape shape) {
  return [=](Operands& operands) {
    return op::RowDots{operands.output("out", {kFp32, 1, shape.rows}), operands.input("a", shape),
                       operands.input("b", shape)};
  };
}

Prepare dropout(Shape shape, float rate, uint32_t first_column, bool accumulate, bool in_place) {
  constexpr uint32_t kSeed = 0xFFFFFFE3;  // Adding a column soon wraps round.
  return [=](Operands& operands) {
    const Tensor in = source(operands, "in", shape, in_place);
    return op::Dropout{in_place ? in : destination(operands, shape, accumulate),
                       in,
                       operands.random_bits("row_keys", 1, shape.rows),
                       kSeed,
                       first_column,
                       rate,
                       accumulate};
  };
}

Prepare dequantize(Shape out, QuantisedPlace place, WeightFormat format) {
  return [=](Operands& operands) {
    return op::Dequantize{operands.output("out", out, Accuracy::kExact),
                          quantised_matrix(operands, format, out.rows, out.cols, place)};
  };
}

Prepare quantised_matmul(DType dtype, Product p, QuantisedPlace place, WeightFormat format) {
  return [=](Operands& operands) {
    operands.note_product(dtype, p.k);
    return op::QuantisedMatmul{operands.output("out", {dtype, p.m, p.n}), operands.input("in", {dtype, p.m, p.k}),
                               quantised_matrix(operands, format, p.n, p.k, place)};
  };
}

Prepare matmul(DType dtype, Product p) {
  return [=](Operands& operands) {
    operands.note_product(dtype, p.k);
    const Shape out{p.fp32_out ? kFp32 : dtype, p.m, p.n};
    return op::Matmul{
        p.bias ? operands.output("out", out, Accuracy::kRoundedTerms) : destination(operands, out, p.accumulate),
        operands.input("a", p.transpose_a ? Shape{dtype, p.k, p.m} : Shape{dtype, p.m, p.k}),
        operands.input("b", p.transpose_b ? Shape{dtype, p.n, p.k} : Shape{dtype, p.k, p.n}),
        p.transpose_a,
        p.transpose_b,
        p.accumulate,
        p.bias ? operands.input("bias", {kFp32, 1, p.n}) : Tensor{}};
  };
}

Prepare add_bias(Shape out) {
  return [=](Operands& operands) {
    return op::AddBias{operands.updated("out", out), operands.input("bias", {kFp32, 1, out.cols})};
  };
}

Prepare sum_rows(Shape in) {
  return [=](Operands& operands) {
    return op::SumRows{operands.updated("out", {kFp32, 1, in.cols}), operands.input("in", in)};
  };
}

Prepare gather_rows(Shape out, DType in, int64_t in_rows, float scale) {
  return [=](Operands& operands) {
    return op::GatherRows{operands.output("out", out), operands.input("in", {in, in_rows, out.cols}),
                          operands.integers("index", random_integers(out.rows, {-2, in_rows})), scale};
  };
}

Prepare scatter_add_rows(Shape in, DType out, int64_t out_rows, float scale, bool accumulate) {
  return [=](Operands& operands) {
    std::map<int32_t, std::vector<int32_t>, std::greater<>> groups;
    int32_t source = 0;
    for (const int32_t target : random_integers(in.rows, {-1, out_rows})) {
      if (target >= 0) groups[target].push_back(source);
      ++source;
    }
    std::vector<int32_t> targets;
    std::vector<int32_t> offsets{0};
    std::vector<int32_t> sources;
    for (const auto& [target, members] : groups) {
      targets.push_back(target);
      sources.insert(sources.end(), members.begin(), members.end());
      offsets.push_back(static_cast<int32_t>(sources.size()));
    }
    return op::ScatterAddRows{operands.updated("out", {out, out_rows, in.cols}),
                              operands.input("in", in),
                              operands.integers("targets", targets),
                              operands.integers("offsets", offsets),
                              operands.integers("sources", sources),
                              scale,
                              accumulate};
  };
}

Prepare norm_forward(Shape shape, bool with_branch, bool in_place, NormVariant variant) {
  return [=](Operands& operands) { return make_norm(operands, shape, with_branch, in_place, variant); };
}

Prepare norm_backward(Shape shape, bool with_branch, bool in_place, NormVariant variant) {
  return [=](Operands& operands) {
    const op::NormForward forward = make_norm(operands, shape, false, true, variant);
    operands.backend().run(forward);
    op::NormBackward op{.residual_gradient = operands.updated("residual_gradient", as_fp32(shape)),
                        .weight_gradient = norm_weight_gradient(operands, shape.cols, variant),
                        .out_gradient = source(operands, "out_gradient", shape, in_place),
                        .sum = forward.sum,
                        .rstd = forward.rstd,
                        .weight = forward.weight,
                        .kind = variant.kind};
    if (with_branch) op.branch_gradient = in_place ? op.out_gradient : operands.output("branch_gradient", shape);
    return op;
  };
}

Prepare head_norm_forward(Shape shape, int64_t n, NormVariant variant) {
  return [=](Operands& operands) {
    return op::HeadNormForward{operands.output("out", shape),
                               operands.input("in", shape, normal(variant.mean, 1)),
                               norm_weight(operands, n),
                               norm_bias(operands, n, variant),
                               kNormEpsilon,
                               variant.kind};
  };
}

Prepare head_norm_backward(Shape shape, int64_t n, bool in_place, NormVariant variant) {
  return [=](Operands& operands) {
    const Tensor out_gradient = source(operands, "out_gradient", shape, in_place);
    return op::HeadNormBackward{in_place ? out_gradient : operands.output("in_gradient", shape),
                                norm_weight_gradient(operands, n, variant),
                                out_gradient,
                                operands.input("in", shape, normal(variant.mean, 1)),
                                norm_weight(operands, n),
                                kNormEpsilon,
                                variant.kind};
  };
}

Prepare rotary(Shape heads, int head_size, int rotated, bool inverse) {
  constexpr int64_t kPositions = 50;
  return [=](Operands& operands) {
    return op::Rotary{
        operands.updated("heads", heads),
        operands.input("table", {kFp32, kPositions, rotated}, [](float draw) { return std::sin(3 * draw); }),
        operands.integers("positions", random_integers(heads.rows, {0, kPositions})), head_size, inverse};
  };
}

Prepare activation_forward(Shape shape, op::Activation activation, float deviation, bool fused) {
  return [=](Operands& operands) {
    const auto [gate, up] = gate_and_up(operands, shape, deviation, fused, Accuracy::kExact);
    return op::ActivationForward{operands.output("out", shape), gate, up, activation, kClamp};
  };
}

Prepare activation_backward(Shape shape, op::Activation activation, float deviation, bool fused) {
  return [=](Operands& operands) {
    const auto [gate, up] = gate_and_up(operands, shape, deviation, fused, Accuracy::kFp32);
    return op::ActivationBackward{fused ? gate : operands.output("gate_gradient", shape),
                                  fused ? up : operands.output("up_gradient", shape),
                                  operands.input("out_gradient", shape),
                                  gate,
                                  up,
                                  activation,
                                  kClamp};
  };
}

Prepare ungated_forward(Shape shape, op::Activation activation) {
  return [=](Operands& operands) {
    return op::ActivationForward{
        operands.output("out", shape), operands.input("gate", shape, normal(0, 2)), {}, activation};
  };
}

Prepare ungated_backward(Shape shape, op::Activation activation, bool in_place) {
  return [=](Operands& operands) {
    const Tensor gate = source(operands, "gate", shape, in_place, normal(0, 2));
    return op::ActivationBackward{.gate_gradient = in_place ? gate : operands.output("gate_gradient", shape),
                                  .out_gradient = operands.input("out_gradient", shape),
                                  .gate = gate,
                                  .activation = activation};
  };
}

Prepare attention_forward(DType dtype, const AttentionShape& shape) {
  return [=](Operands& operands) { return make_attention(operands, dtype, shape); };
}

Prepare attention_backward(DType dtype, const AttentionShape& shape) {
  return [=](Operands& operands) {
    const op::AttentionForward forward = make_attention(operands, dtype, shape);
    operands.backend().run(forward);
    const auto [q, k, v] =
        make_triple(dtype, shape, {"q_gradient", "k_gradient", "v_gradient", "qkv_gradient"},
                    [&](const char* name, Shape part) { return operands.output(name, part, Accuracy::kRoundedTerms); });
    return op::AttentionBackward{q,
                                 k,
                                 v,
                                 operands.output("scratch", {kFp32, shape.heads, q.rows}, Accuracy::kScratch),
                                 operands.input("out_gradient", {dtype, q.rows, q.cols}),
                                 forward.out,
                                 forward.log_sum_exp,
                                 forward.attention};
  };
}

Prepare logit_statistics(int64_t tokens, int64_t share, Logits logits) {
  return [=](Operands& operands) {
    return op::LogitStatistics{
        operands.output("out", {kFp32, tokens, 4}), operands.input("logits", {kFp32, tokens, share}, values_of(logits)),
        operands.integers("labels", random_integers(tokens, {-1, share})), logits.soft_cap, logits.scale};
  };
}

Prepare logit_gradient(Shape out, bool in_place, Logits logits) {
  const float above_most = logits.mean + 13;
  const float log_sum_exp =
      logits.scale * (logits.soft_cap > 0 ? std::min(above_most, logits.soft_cap + 2) : above_most);
  return [=](Operands& operands) {
    const Tensor raw = source(operands, "logits", as_fp32(out), in_place, values_of(logits));
    return op::LogitGradient{in_place ? raw : operands.output("out", out),
                             raw,
                             operands.integers("labels", random_integers(out.rows, {-1, out.cols})),
                             operands.input("log_sum_exp", {kFp32, 1, out.rows}, normal(log_sum_exp, 0.3F)),
                             operands.input("weights", {kFp32, 1, out.rows}),
                             logits.soft_cap,
                             logits.scale};
  };
}

Prepare sum_squares(int64_t rows, int64_t cols) {
  return [=](Operands& operands) {
    return op::SumSquares{operands.output("out", {kFp32, 1, 1}), operands.input("in", {kFp32, rows, cols})};
  };
}

Prepare adamw(DType rounded, int64_t count, float magnitude) {
  return [=](Operands& operands) {
    const Shape shape{kFp32, 1, count};
    const auto squares = [=](float draw) { return magnitude * magnitude * (0.1F + draw * draw); };
    return op::AdamW{.master = operands.updated("master", shape),
                     .first_moment = operands.updated("first_moment", shape, Accuracy::kFp32, normal(0, magnitude)),
                     .second_moment = operands.updated("second_moment", shape, Accuracy::kFp32, squares),
                     .gradient = operands.updated("gradient", shape, Accuracy::kExact, normal(0, 4 * magnitude)),
                     .rounded = rounded == kFp32 ? Tensor{} : operands.output("rounded", {rounded, 1, count}),
                     .gradient_scale = 0.7F,
                     .rate = 0.1F,
                     .beta1 = 0.9,
                     .beta2 = 0.999,
                     .correction1 = 0.65F,
                     .correction2 = 0.3F,
                     .epsilon = 1e-8F,
                     .weight_decay = 0.2F};
  };
}

}  // namespace preftune::cases
