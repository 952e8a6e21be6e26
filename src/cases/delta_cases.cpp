// The convolution and the gated delta rule, on packed rows and with a cache.
#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

using enum Layout;
using Segments = std::vector<op::Segment>;

struct Texts {
  Segments segments;
  std::vector<int32_t> cache_rows;  // None without a cache.

  int64_t tokens() const { return segments.empty() ? 0 : segments.back().query_begin + segments.back().query_count; }

  op::Sequences sequences(Operands& operands) const {
    std::vector<int32_t> fields;
    for (const op::Segment& s : segments)
      fields.insert(fields.end(), {s.query_begin, s.query_count, s.key_begin, s.key_count, s.prefix_begin,
                                   s.prefix_count, s.followers});
    return {operands.keep(segments), operands.integers("segments", fields),
            cache_rows.empty() ? Tensor{} : operands.integers("cache_rows", cache_rows)};
  }

  // With two rows that no segment has.
  Tensor cache(Operands& operands, int64_t width) const {
    if (cache_rows.empty()) return {};
    return operands.updated("cache", {kFp32, std::ssize(cache_rows) + 2, width}, Accuracy::kFp32,
                            [](float x) { return 0.3F * x; });
  }
};

op::Convolution convolution_of(Operands& operands, DType dtype, const Texts& texts, int64_t n, int width) {
  return {operands.input("in", {dtype, texts.tokens(), n}), operands.input("weight", {kFp32, 1, n * width}), width,
          texts.sequences(operands)};
}

Prepare convolution_forward(DType dtype, const Texts& texts, int64_t n, int width) {
  return [=](Operands& operands) -> Operation {
    return op::ConvolutionForward{operands.output("out", {dtype, texts.tokens(), n}),
                                  texts.cache(operands, (width - 1) * n),
                                  convolution_of(operands, dtype, texts, n, width)};
  };
}

Prepare convolution_backward(DType dtype, const Texts& texts, int64_t n, int width, bool frozen) {
  return [=](Operands& operands) -> Operation {
    const Shape shape{dtype, texts.tokens(), n};
    return op::ConvolutionBackward{operands.output("in_gradient", shape, Accuracy::kRoundedTerms),
                                   frozen ? Tensor{} : operands.updated("weight_gradient", {kFp32, 1, n * width}),
                                   operands.updated("out_gradient", shape),
                                   convolution_of(operands, dtype, texts, n, width)};
  };
}

struct DeltaShape {
  Texts texts;
  int key_size = 64;
  int value_size = 64;
  int64_t key_heads = 1;
  int64_t group_size = 2;
  float log_rate = -3;  // Its mean over the heads. At -3 a head remembers some tens of tokens.
  bool frozen = false;

  Shape keys(DType dtype) const { return {dtype, texts.tokens(), key_heads * key_size}; }
  Shape values(DType dtype) const { return {dtype, texts.tokens(), key_heads * group_size * value_size}; }
  Shape gates(DType dtype) const { return {dtype, texts.tokens(), key_heads * group_size}; }
  Shape of_heads() const { return {kFp32, 1, key_heads * group_size}; }
};

op::DeltaRule rule_of(Operands& operands, DType dtype, const DeltaShape& shape) {
  // Keys that follow a SiLU lean one way, which is what makes a chunk's tokens depend on one another.
  const auto leaning = [](float x) { return x + 0.5F; };
  return {.q = operands.input("q", shape.keys(dtype), leaning),
          .k = operands.input("k", shape.keys(dtype), leaning),
          .v = operands.input("v", shape.values(dtype)),
          .a = operands.input("a", shape.gates(dtype)),
          .b = operands.input("b", shape.gates(dtype)),
          .log_rate = operands.input("log_rate", shape.of_heads(), [&](float x) { return shape.log_rate + 0.5F * x; }),
          .a_bias = operands.input("a_bias", shape.of_heads()),
          .key_size = shape.key_size,
          .value_size = shape.value_size,
          .sequences = shape.texts.sequences(operands)};
}

// A misaligned layout does not apply to it.
Tensor scratch_of(Operands& operands, int64_t floats) {
  constexpr int64_t kAlignment = 256;
  const Tensor room = operands.output("scratch", {kFp32, 1, floats + kAlignment / 4}, Accuracy::kScratch);
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(room.data) % kAlignment);
  return room.slice_cols(Range{0, floats}.shifted((round_up(address, kAlignment) - address) / 4));
}

Prepare delta_rule_forward(DType dtype, const DeltaShape& shape) {
  return [=](Operands& operands) -> Operation {
    const op::DeltaRule rule = rule_of(operands, dtype, shape);
    return op::DeltaRuleForward{operands.output("out", shape.values(dtype), Accuracy::kRoundedTerms),
                                shape.texts.cache(operands, rule.state_size()),
                                scratch_of(operands, rule.forward_scratch()), rule};
  };
}

Prepare delta_rule_backward(DType dtype, const DeltaShape& shape) {
  return [=](Operands& operands) -> Operation {
    const op::DeltaRule rule = rule_of(operands, dtype, shape);
    const auto gradient = [&](const char* name, Shape like) {
      return operands.output(name, like, Accuracy::kRoundedTerms);
    };
    const auto of_heads = [&](const char* name) {
      return shape.frozen ? Tensor{} : operands.updated(name, shape.of_heads());
    };
    return op::DeltaRuleBackward{.q_gradient = gradient("q_gradient", shape.keys(dtype)),
                                 .k_gradient = gradient("k_gradient", shape.keys(dtype)),
                                 .v_gradient = gradient("v_gradient", shape.values(dtype)),
                                 .a_gradient = gradient("a_gradient", shape.gates(dtype)),
                                 .b_gradient = gradient("b_gradient", shape.gates(dtype)),
                                 .log_rate_gradient = of_heads("log_rate_gradient"),
                                 .a_bias_gradient = of_heads("a_bias_gradient"),
                                 .scratch = scratch_of(operands, rule.backward_scratch()),
                                 .out_gradient = operands.input("out_gradient", shape.values(dtype)),
                                 .rule = rule};
  };
}

}  // namespace

void add_delta_cases(const Table& table) {
  const DType dtype = table.dtype;
  const Texts pairs{packed_segments({{70, 66, 9}, {5}, {64, 1, 64}})};
  const Texts short_prompts{packed_segments({{1, 1, 2, 5}, {2, 3, 1}, {1}, {3, 17}})};
  // A text of one token, two that go on from their prompts, and one that goes on from its own tokens.
  const Texts decode{{{0, 1, 0, 1}, {1, 1, 9, 1, 2, 7}, {2, 1, 20, 5, 2, 7}, {3, 1, 30, 2}}, {5, 0, 3, 2}};
  const Texts prefill{{{0, 70, 0, 90}, {70, 2, 100, 2}, {72, 1, 110, 4}, {73, 65, 120, 65}}, {1, 4, 0, 5}};

  const auto convolution = [&](const char* label, Layout layout, const Texts& texts, int64_t n, int width,
                               bool frozen = false) {
    table.add("convolution_forward", label, layout, convolution_forward(dtype, texts, n, width));
    if (texts.cache_rows.empty())
      table.add("convolution_backward", label, layout, convolution_backward(dtype, texts, n, width, frozen));
  };
  convolution("no_channels", kDense, pairs, 0, 4);
  convolution("pairs", kPadded, pairs, 192, 4);
  convolution("short_prompts", kDense, short_prompts, 48, 4);
  convolution("width2_frozen", kDense, short_prompts, 16, 2, true);
  convolution("width3_misaligned", kMisaligned, pairs, 37, 3);
  convolution("decode", kPadded, decode, 96, 4);
  convolution("prefill", kMisaligned, prefill, 37, 4);

  const auto rule = [&](const char* label, Layout layout, const DeltaShape& shape) {
    table.add("delta_rule_forward", label, layout, delta_rule_forward(dtype, shape));
    if (shape.texts.cache_rows.empty())
      table.add("delta_rule_backward", label, layout, delta_rule_backward(dtype, shape));
  };
  rule("no_heads", kDense, {.texts = pairs, .key_heads = 0});
  rule("d64", kPadded, {.texts = pairs, .key_heads = 2});
  rule("d128", kDense,
       {.texts = {packed_segments({{67, 20, 3}})}, .key_size = 128, .value_size = 128, .group_size = 3});
  rule("d16_short_prompts", kDense, {.texts = short_prompts, .key_size = 16, .value_size = 16, .key_heads = 3});
  rule("d48x32_misaligned", kMisaligned,
       {.texts = pairs, .key_size = 48, .value_size = 32, .key_heads = 3, .group_size = 1});
  rule("d32_long_memory_frozen", kDense,
       {.texts = {packed_segments({{200, 130}})}, .key_size = 32, .value_size = 32, .log_rate = -7, .frozen = true});
  rule("d32_short_memory", kPadded, {.texts = pairs, .key_size = 32, .value_size = 32, .key_heads = 2, .log_rate = 2});
  rule("d128_decode", kPadded, {.texts = decode, .key_size = 128, .value_size = 128, .key_heads = 2});
  rule("d48x32_decode", kMisaligned, {.texts = decode, .key_size = 48, .value_size = 32, .group_size = 3});
  rule("d64_prefill", kPadded, {.texts = prefill});
}

}  // namespace preftune::cases
