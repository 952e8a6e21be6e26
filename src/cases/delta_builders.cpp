#include "cases/delta_builders.h"

namespace preftune::cases {
namespace {

// On tensor cores, up to 14 factors are rounded on the way to a result of the chunked delta rule, each by about 0.4 of
// the largest rounding error. Together that is 1.5, and a tensor's worst value is off by twice as much.
constexpr int kChainRoundings = 4;
// A head's parameter sums such results over all tokens. They cancel more than their errors do, which neighbours share.
constexpr int kHeadRoundings = 8;

op::Sequences sequences_of(Operands& operands, const Texts& texts) {
  const Tensor fields = op::fields_of(texts.segments);
  return {operands.keep(texts.segments),
          operands.integers("segments", {fields.row<int32_t>(), static_cast<size_t>(fields.cols)}),
          texts.cache_rows.empty() ? Tensor{} : operands.integers("cache_rows", texts.cache_rows)};
}

// With two rows that no segment has.
Tensor cache_of(Operands& operands, const Texts& texts, int64_t width) {
  if (texts.cache_rows.empty()) return {};
  return operands.updated("cache", {kFp32, std::ssize(texts.cache_rows) + 2, width}, Accuracy::kFp32,
                          [](float x) { return 0.3F * x; });
}

op::Convolution convolution_of(Operands& operands, DType dtype, const Texts& texts, int64_t n, int width) {
  return {operands.input("in", {dtype, texts.tokens(), n}), operands.input("weight", {kFp32, 1, n * width}), width,
          sequences_of(operands, texts)};
}

op::DeltaRule rule_of(Operands& operands, DType dtype, const DeltaShape& shape) {
  // Keys that follow a SiLU lean one way, which is what makes a chunk's tokens depend on one another.
  const auto leaning = [&](float x) { return shape.key_scale * (x + 0.5F); };
  return {.q = operands.input("q", shape.keys(dtype), leaning),
          .k = operands.input("k", shape.keys(dtype), leaning),
          .v = operands.input("v", shape.values(dtype), [&](float x) { return shape.value_scale * x; }),
          .a = operands.input("a", shape.gates(dtype)),
          .b = operands.input("b", shape.gates(dtype)),
          .log_rate = operands.input("log_rate", shape.of_heads(), [&](float x) { return shape.log_rate + 0.5F * x; }),
          .a_bias = operands.input("a_bias", shape.of_heads()),
          .key_size = shape.key_size,
          .value_size = shape.value_size,
          .sequences = sequences_of(operands, shape.texts)};
}

// A misaligned layout does not apply to it.
Tensor scratch_of(Operands& operands, int64_t floats) {
  constexpr int64_t kAlignment = 256;
  const Tensor room = operands.output("scratch", {kFp32, 1, floats + kAlignment / 4}, Accuracy::kScratch);
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(room.data) % kAlignment);
  return room.slice_cols(Range{0, floats}.shifted((round_up(address, kAlignment) - address) / 4));
}

}  // namespace

Texts decoded_texts(int32_t count) {
  Texts texts;
  for (int32_t i = 0; i < count; ++i) {
    texts.segments.push_back({.query_begin = i, .query_count = 1, .key_begin = 2 * i, .key_count = 2});
    texts.cache_rows.push_back(count - i);
  }
  return texts;
}

Prepare convolution_forward(DType dtype, const Texts& texts, int64_t n, int width) {
  return [=](Operands& operands) -> Operation {
    return op::ConvolutionForward{operands.output("out", {dtype, texts.tokens(), n}),
                                  cache_of(operands, texts, (width - 1) * n),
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

Prepare delta_rule_forward(DType dtype, const DeltaShape& shape) {
  return [=](Operands& operands) -> Operation {
    const op::DeltaRule rule = rule_of(operands, dtype, shape);
    const Tensor cache = cache_of(operands, shape.texts, rule.state_size());
    const Tensor out = operands.output("out", shape.values(dtype), Accuracy::kRoundedTerms);
    if (cache.empty() || !rule.decodes()) {
      for (const Tensor& result : {out, cache}) operands.note_chain(result, dtype, kChainRoundings);
    }
    return op::DeltaRuleForward{out, cache, scratch_of(operands, rule.forward_scratch()), rule};
  };
}

Prepare delta_rule_backward(DType dtype, const DeltaShape& shape) {
  return [=](Operands& operands) -> Operation {
    const op::DeltaRule rule = rule_of(operands, dtype, shape);
    // Subnormal results have too few digits for the bound on a tensor's typical error, so each value is bounded alone.
    const bool subnormal = dtype == DType::kFp16 && shape.gradient_scale < 1;
    const auto gradient = [&](const char* name, Shape like) {
      const Tensor result = operands.output(name, like, subnormal ? Accuracy::kFp32 : Accuracy::kRoundedTerms);
      return operands.note_chain(result, dtype, kChainRoundings);
    };
    const auto scaled = [&](float x) { return shape.gradient_scale * x; };
    const auto of_heads = [&](const char* name) {
      if (shape.frozen) return Tensor{};
      return operands.note_chain(operands.updated(name, shape.of_heads(), Accuracy::kFp32, scaled), dtype,
                                 kHeadRoundings);
    };
    return op::DeltaRuleBackward{.q_gradient = gradient("q_gradient", shape.keys(dtype)),
                                 .k_gradient = gradient("k_gradient", shape.keys(dtype)),
                                 .v_gradient = gradient("v_gradient", shape.values(dtype)),
                                 .a_gradient = gradient("a_gradient", shape.gates(dtype)),
                                 .b_gradient = gradient("b_gradient", shape.gates(dtype)),
                                 .log_rate_gradient = of_heads("log_rate_gradient"),
                                 .a_bias_gradient = of_heads("a_bias_gradient"),
                                 .scratch = scratch_of(operands, rule.backward_scratch()),
                                 .out_gradient = operands.input("out_gradient", shape.values(dtype), scaled),
                                 .rule = rule};
  };
}

}  // namespace preftune::cases
