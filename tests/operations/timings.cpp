#include "operations/timings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "cases/builders.h"
#include "cases/delta_builders.h"

namespace preftune::cases {
namespace {

struct Model {
  int64_t hidden;
  int64_t intermediate;
  int64_t vocabulary;
  int64_t head_tokens;                      // In one chunk of logits.
  std::vector<std::vector<int32_t>> pairs;  // The lengths of a prompt and of its answers.
  int32_t decode_keys;                      // In a prompt, and in each of its samples.
  AttentionShape attention;                 // Without segments.
  int64_t probe_side;
  int64_t probe_values;
};

Model model_of(ModelSize size) {
  if (size == ModelSize::kTiny) return {64, 128, 256, 8, {{5, 9, 6}}, 2, {.heads = 2, .group_size = 2}, 64, 1 << 12};
  if (size == ModelSize::kSmall) {
    return {576, 1536, 49152, 256, {{150, 420, 331}}, 150, {.heads = 9, .group_size = 3}, 1536, 1 << 26};
  }
  const std::vector<std::vector<int32_t>> pairs{{1024, 1536, 1536}, {500, 2000, 1596}};
  return {4096, 14336, 128256, 1024, pairs, 150, {.head_size = 128, .heads = 32, .group_size = 4}, 8192, 1 << 28};
}

struct Recipe {
  Prepare prepare;
  std::string sizes;
};

Timing timing_of(const char* operation, DType dtype, const std::string& label, Recipe recipe, double flops,
                 int64_t bytes) {
  const std::string name = fmt::format("{}/{}/{}", operation, name_of(dtype), label);
  return {{name, dtype, Layout::kDense, std::move(recipe.prepare)},
          flops,
          static_cast<double>(bytes),
          std::move(recipe.sizes)};
}

std::string sizes_of(Shape shape, const std::string& more = "") {
  return fmt::format(R"({{"rows":{},"cols":{}{}{}}})", shape.rows, shape.cols, more.empty() ? "" : ",", more);
}

Timing product_timing(DType dtype, const std::string& label, Product p) {
  const std::string sizes =
      fmt::format(R"({{"m":{},"n":{},"k":{},"transpose_a":{},"transpose_b":{},"accumulate":{},"fp32_out":{}}})", p.m,
                  p.n, p.k, p.transpose_a, p.transpose_b, p.accumulate, p.fp32_out);
  const int64_t t = size_of(dtype);
  return timing_of("matmul", dtype, label, {matmul(dtype, p), sizes}, 2.0 * p.m * p.n * p.k,
                   (p.m + p.n) * p.k * t + p.m * p.n * (p.fp32_out ? 4 : t) * (p.accumulate ? 2 : 1));
}

// A layer of experts, each with `inner` features.
struct Experts {
  const char* suffix;  // Of the timings' labels.
  int64_t count;
  int64_t top_k;
  int64_t inner;
};

// The products of one projection in a mixture of experts, each of which has an equal share of the rows.
std::vector<Timing> expert_timings(DType dtype, const Experts& experts, int64_t tokens, int64_t k) {
  const int64_t n = experts.inner;
  const std::vector<int32_t> equal(experts.count,
                                   static_cast<int32_t>(ceil_div(tokens * experts.top_k, experts.count)));
  std::vector<int32_t> one_token(experts.count);
  for (int64_t i = 0; i < experts.top_k; ++i) one_token[i * experts.count / experts.top_k] = 1;
  const auto timing = [&](const char* operation, const char* product, const char* variant,
                          const std::vector<int32_t>& rows, Prepare prepare, double weight_bytes) {
    const int64_t all = std::accumulate(rows.begin(), rows.end(), 0);
    const int64_t busy = experts.count - std::ranges::count(rows, 0);
    const std::string sizes = fmt::format(R"({{"experts":{},"rows":{},"n":{},"k":{},"product":"{}"}})", experts.count,
                                          rows.front(), n, k, product);
    return timing_of(operation, dtype, fmt::format("{}{}{}", product, variant, experts.suffix),
                     {std::move(prepare), sizes}, 2.0 * all * n * k,
                     all * (n + k) * size_of(dtype) + std::llround(weight_bytes * busy * n * k));
  };
  const auto t = static_cast<double>(size_of(dtype));
  std::vector<Timing> timings{
      timing("grouped_matmul", "forward", "", equal, grouped_matmul(dtype, {"", equal, n, k}, dtype, true, false), t),
      timing("grouped_matmul", "input_gradient", "", equal,
             grouped_matmul(dtype, {"", equal, k, n}, dtype, false, false), t),
      timing("grouped_gradient", "weight_gradient", "", equal, grouped_gradient(dtype, {"", equal, n, k}), 8)};
  for (const WeightFormat format : {WeightFormat::kNf4Double, WeightFormat::kInt8, WeightFormat::kMxfp4}) {
    const auto add = [&](const char* product, const std::vector<int32_t>& rows, bool forward) {
      const GroupedShape shape{"", rows, forward ? n : k, forward ? k : n};
      timings.push_back(timing("grouped_quantised_matmul", product, format_label(format), rows,
                               grouped_quantised_matmul(dtype, shape, format, forward, k), code_bits(format) / 8.0));
    };
    add("forward", equal, true);
    add("input_gradient", equal, false);
    add("decode", one_token, true);
  }
  return timings;
}

// All else that a mixture of experts does.
std::vector<Timing> routing_timings(DType dtype, const Experts& experts, int64_t tokens, int64_t hidden) {
  const int64_t slots = tokens * experts.top_k;
  const int64_t logits = tokens * experts.count;
  const Mixture mixture{tokens, experts.count, experts.top_k};
  const GroupedShape rows{"", std::vector(experts.count, static_cast<int32_t>(ceil_div(slots, experts.count))), hidden};
  const std::string sizes =
      sizes_of({dtype, tokens, hidden}, fmt::format(R"("experts":{},"top_k":{})", experts.count, experts.top_k));
  const auto timing = [&](const char* operation, Prepare prepare, int64_t bytes) {
    return timing_of(operation, dtype, fmt::format("experts{}", experts.suffix), {std::move(prepare), sizes}, 0, bytes);
  };
  const int64_t t = size_of(dtype);
  return {timing("route", route(mixture), 8 * logits + 16 * slots),
          timing("route_backward", route_backward(dtype, mixture, false), t * logits + 16 * slots),
          timing("router_usage", router_usage(mixture), 4 * (logits + tokens + slots)),
          timing("combine", combine(dtype, mixture, hidden, true), t * (tokens + slots) * hidden),
          timing("add_bias", grouped_bias(dtype, rows), 2 * t * slots * hidden),
          timing("sum_rows", grouped_sum_rows(dtype, rows), t * slots * hidden),
          timing("grouped_dropout", grouped_dropout(dtype, rows, 0.05F, false), 2 * t * slots * hidden)};
}

// A layer with two adapted modules, such as gate and up.
std::vector<Timing> fused_lora_timings(DType dtype, int64_t tokens, int64_t inputs, int64_t outputs) {
  std::vector<Timing> timings;
  if (dtype == kFp32) return timings;
  for (const LoraShape& shape : {LoraShape{tokens, inputs, {outputs, outputs}, 16},
                                 {tokens, inputs, {outputs, outputs}, 16, 0.05F},
                                 {tokens, inputs, {outputs, outputs}, 64},
                                 {64, inputs, {outputs, outputs}, 16}}) {
    const auto add = [&](const char* operation, Prepare prepare, int64_t columns) {
      const std::string label =
          fmt::format("{}_rows_rank{}{}", shape.tokens, shape.rank, shape.rate > 0 ? "_dropout" : "");
      timings.push_back(
          timing_of(operation, dtype, label, {std::move(prepare), "{}"}, 0, shape.tokens * columns * size_of(dtype)));
      timings.back().c.gpu_only = true;
    };
    add("lora_project", lora_project(dtype, shape, true), inputs);
    add("lora_input_gradient", lora_input_gradient(dtype, shape), 2 * inputs);
    add("lora_gradients", lora_gradients(dtype, shape), inputs + 2 * outputs);
  }
  return timings;
}

// A draw from the whole vocabulary, and the search for top-p's threshold.
std::vector<Timing> sampling_timings(DType dtype, Shape logits) {
  const Prepare draw = [=](Operands& operands) {
    return op::SampleLogits{operands.output("out", {kFp32, logits.rows, op::SampleLogits::kColumns}),
                            {operands.input("logits", logits)},
                            operands.random_bits("keys", logits.rows, 2)};
  };
  const std::string label = fmt::format("decode_{}_rows", logits.rows);
  const int64_t bytes = 4 * logits.rows * logits.cols;
  return {timing_of("sample_logits", dtype, label, {draw, sizes_of(logits)}, 0, bytes),
          timing_of("filter_thresholds", dtype, label,
                    {filter_thresholds({logits.rows, logits.cols}, {.top_p = 0.95F}), sizes_of(logits)}, 0, bytes)};
}

std::string attention_sizes(const AttentionShape& shape, const std::string& more) {
  return fmt::format(R"({{"heads":{},"kv_heads":{},"head_size":{},{}}})", shape.heads, shape.heads / shape.group_size,
                     shape.head_size, more);
}

// A gated delta net with a key head for every two of attention's heads, and two value heads for each. At the large size
// that is Qwen3.5's. The FLOPs are those of the token-by-token form.
std::vector<Timing> delta_net_timings(DType dtype, const Model& model) {
  constexpr int kWidth = 4;
  constexpr int32_t kDecodedRows = 32;
  const int size = model.attention.head_size;
  const DeltaShape shape{.texts = {packed_segments(model.pairs)},
                         .key_size = size,
                         .value_size = size,
                         .key_heads = model.attention.heads / 2};
  DeltaShape step = shape;
  step.texts = decoded_texts(kDecodedRows);
  const int64_t tokens = shape.texts.tokens();
  const int64_t values = shape.values(dtype).cols;
  const int64_t channels = 2 * shape.keys(dtype).cols + values;
  const int64_t t = size_of(dtype);
  const std::string of_convolution =
      fmt::format(R"({{"pairs":{},"channels":{},"width":{}}})", model.pairs, channels, kWidth);
  const auto of_rule = [&](const std::string& texts) {
    return fmt::format(R"({{{},"key_heads":{},"heads":{},"size":{}}})", texts, shape.key_heads, values / size, size);
  };
  const std::string pairs = of_rule(fmt::format(R"("pairs":{})", model.pairs));
  const double flops = 6.0 * size * values;
  return {timing_of("convolution_forward", dtype, "pairs",
                    {convolution_forward(dtype, shape.texts, channels, kWidth), of_convolution}, 0,
                    2 * tokens * channels * t),
          timing_of("convolution_backward", dtype, "pairs",
                    {convolution_backward(dtype, shape.texts, channels, kWidth, false), of_convolution}, 0,
                    4 * tokens * channels * t),
          timing_of("delta_rule_forward", dtype, "pairs", {delta_rule_forward(dtype, shape), pairs}, flops * tokens,
                    tokens * (channels + values) * t),
          timing_of("delta_rule_backward", dtype, "pairs", {delta_rule_backward(dtype, shape), pairs},
                    2 * flops * tokens, tokens * (2 * channels + values) * t),
          timing_of("delta_rule_forward", dtype, fmt::format("decode_{}_rows", kDecodedRows),
                    {delta_rule_forward(dtype, step), of_rule(fmt::format(R"("rows":{})", kDecodedRows))},
                    flops * kDecodedRows, 8 * values * size * kDecodedRows)};
}

}  // namespace

std::vector<Timing> rate_probes(ModelSize size, DType dtype) {
  const Model model = model_of(size);
  const Shape values{kFp32, model.probe_values / 1024, 1024};
  return {
      product_timing(dtype, "square", {model.probe_side, model.probe_side, model.probe_side, false, true}),
      timing_of("sum_squares", kFp32, "reading", {sum_squares(1, model.probe_values), "{}"}, 0, model.probe_values * 4),
      timing_of("scale", kFp32, "rewriting", {scale(values, false, false, true), "{}"}, 0, model.probe_values * 8)};
}

std::vector<Timing> timing_cases(ModelSize size, DType dtype) {
  const Model model = model_of(size);
  AttentionShape attention = model.attention;
  attention.segments = packed_segments(model.pairs);
  attention.fused = true;
  int64_t tokens = 0;
  double scores = 0;
  for (const op::Segment& segment : attention.segments) {
    tokens += segment.query_count;
    scores += segment.query_count * (segment.prefix_count + (segment.key_count + 1) / 2.0);
  }
  const int64_t q = attention.heads * attention.head_size;
  const int64_t kv = q / attention.group_size;
  const int64_t t = size_of(dtype);

  std::vector<Timing> timings;
  const auto add = [&](const char* operation, const std::string& label, Recipe recipe, double flops, int64_t bytes) {
    timings.push_back(timing_of(operation, dtype, label, std::move(recipe), flops, bytes));
  };
  const auto add_product = [&](const std::string& label, Product p, Layout layout = Layout::kDense) {
    timings.push_back(product_timing(dtype, label, p));
    timings.back().c.layout = layout;
  };

  for (const auto& [name, rows, out, in] : {std::tuple{"qkv", tokens, q + 2 * kv, model.hidden},
                                            {"out", tokens, model.hidden, q},
                                            {"gate_up", tokens, 2 * model.intermediate, model.hidden},
                                            {"down", tokens, model.hidden, model.intermediate},
                                            {"head", model.head_tokens, model.vocabulary, model.hidden}}) {
    add_product(fmt::format("{}_forward", name), {rows, out, in, false, true, false, out == model.vocabulary});
    add_product(fmt::format("{}_input_gradient", name), {rows, in, out});
    add_product(fmt::format("{}_weight_gradient", name), {out, in, rows, true, false, true, true});
  }
  // On a GPU this takes the algorithm that was chosen for half as many tokens again, where PyTorch asks for its own.
  const int64_t uneven = tokens / 2 + 3;
  add_product("qkv_forward_uneven", {uneven, q + 2 * kv, model.hidden, false, true});
  add_product("qkv_weight_gradient_uneven", {q + 2 * kv, model.hidden, uneven, true, false, true, true});
  // An adapter on the up projection: x A^T, then that times B^T, and the gradients of both products. The operands
  // are strided, as the columns of a fused projection are.
  for (const int64_t rank : {8, 16, 64}) {
    const auto add_step = [&](const char* step, Product p) {
      add_product(fmt::format("lora{}_{}", rank, step), p, Layout::kPadded);
    };
    add_step("a_forward", {tokens, rank, model.hidden, false, true});
    add_step("b_forward", {tokens, model.intermediate, rank, false, true, true});
    add_step("b_input_gradient", {tokens, rank, model.intermediate});
    add_step("a_input_gradient", {tokens, model.hidden, rank, false, false, true});
    add_step("b_weight_gradient", {model.intermediate, rank, tokens, true, false, true, true});
    add_step("a_weight_gradient", {rank, model.hidden, tokens, true, false, true, true});
  }
  const auto add_all = [&](std::vector<Timing> some) { std::ranges::move(some, std::back_inserter(timings)); };
  add_all(fused_lora_timings(dtype, tokens, model.hidden, model.intermediate));
  // A few large experts, as in Mixtral, and many small ones, as in Qwen3-MoE.
  for (const Experts& experts : {Experts{"", 8, 2, model.intermediate}, {"_of_128", 128, 8, model.intermediate / 16}}) {
    add_all(expert_timings(dtype, experts, tokens, model.hidden));
    add_all(routing_timings(dtype, experts, tokens, model.hidden));
  }
  const std::string pairs = attention_sizes(attention, fmt::format(R"("pairs":{})", model.pairs));
  add("attention_forward", "pairs", {attention_forward(dtype, attention), pairs}, 4 * scores * q,
      2 * tokens * (q + kv) * t);
  add("attention_backward", "pairs", {attention_backward(dtype, attention), pairs}, 8 * scores * q,
      4 * tokens * (q + kv) * t);
  add_all(delta_net_timings(dtype, model));

  // Decoding. Only the head's weight is too large for a CPU's cache, as all of a model's weights are together.
  for (const int32_t rows : {1, 8, 16, 32}) {
    add_product(fmt::format("decode_head_{}_rows", rows),
                {rows, model.vocabulary, model.hidden, false, true, false, true});
  }
  for (const int32_t rows : {1, 8}) {
    const Product p{rows, 2 * model.intermediate, model.hidden};
    add("quantised_matmul", fmt::format("decode_{}_rows", rows),
        {quantised_matmul(dtype, p, {0, p.k}, WeightFormat::kNf4Double), "{}"}, 2.0 * p.m * p.n * p.k,
        p.n * p.k * 33 / 64 + p.m * (p.n + p.k) * t);
    add("quantised_matmul", fmt::format("decode_{}_rows_int8", rows),
        {quantised_matmul(dtype, p, {0, p.k}, WeightFormat::kInt8), "{}"}, 2.0 * p.m * p.n * p.k,
        p.n * (p.k + 4) + p.m * (p.n + p.k) * t);
  }
  constexpr int32_t kSamples = 8;
  const int32_t keys = model.decode_keys;
  for (const int32_t prompts : {1, 4, 32}) {
    AttentionShape step = model.attention;
    step.segments = decode_segments(prompts, kSamples, keys, keys);
    const std::string sizes =
        attention_sizes(step, fmt::format(R"("rows":{},"keys":{})", prompts * kSamples, 2 * keys));
    add("attention_forward", fmt::format("decode_{}_rows", prompts * kSamples), {attention_forward(dtype, step), sizes},
        8.0 * prompts * kSamples * keys * q, 2 * prompts * (kSamples + 1) * keys * kv * t);
  }
  add_all(sampling_timings(dtype, {kFp32, 16, model.vocabulary}));

  // The rest only move memory: so many bytes for each element of their shape.
  const auto add_pass = [&](const char* operation, const char* label, Shape shape, Prepare prepare, double bytes,
                            const std::string& more = "") {
    add(operation, label, {std::move(prepare), sizes_of(shape, more)}, 0.0,
        static_cast<int64_t>(bytes * shape.rows * shape.cols));
  };
  const Shape stream{dtype, tokens, model.hidden};
  const Shape inner{dtype, tokens, model.intermediate};
  const Shape queries{dtype, tokens, q};
  const Shape rotated{dtype, tokens, q + kv};
  const Shape gate_up{dtype, 2 * model.intermediate, model.hidden};
  const Shape logits{dtype, model.head_tokens, model.vocabulary};
  const Shape weights{kFp32, 1, model.vocabulary * model.hidden};
  const int head = attention.head_size;
  const std::string head_size = fmt::format(R"("head_size":{})", head);
  const auto silu = op::Activation::kSilu;
  add_pass("zero", "stream", stream, zero(stream), t);
  add_pass("copy", "from_fp32", stream, copy(stream, kFp32), 4 + t, R"("source":"fp32")");
  add_pass("copy", "gate_up_from_bf16", gate_up, copy(gate_up, DType::kBf16), 2 + t, R"("source":"bf16")");
  add_pass("dequantize", "gate_up", gate_up, dequantize(gate_up, {0, model.hidden}, WeightFormat::kNf4),
           t + 0.5 + 4.0 / 64);
  add_pass("dequantize", "gate_up_double", gate_up, dequantize(gate_up, {0, model.hidden}, WeightFormat::kNf4Double),
           t + 0.5 + 1.0 / 64);
  add_pass("dequantize", "gate_up_odd_phases", gate_up,
           dequantize(gate_up, {1, model.hidden + 1}, WeightFormat::kNf4Double), t + 0.5 + 1.0 / 64);
  add_pass("dequantize", "gate_up_int8", gate_up, dequantize(gate_up, {0, model.hidden}, WeightFormat::kInt8), t + 1);
  add_pass("scale", "stream", stream, scale(stream, true, true, false), 3 * t);
  add_pass("row_dots", "stream", stream, row_dots(stream), 2 * t);
  add_pass("dropout", "stream", stream, dropout(stream, 0.05F, 0, false, false), 2 * t);
  add_pass("add_bias", "stream", stream, add_bias(stream), 2 * t);
  add_pass("sum_rows", "stream", stream, sum_rows(stream), t);
  add_pass("gather_rows", "stream", stream, gather_rows(stream, dtype, tokens, 1), 2 * t);
  add_pass("scatter_add_rows", "stream", stream, scatter_add_rows(stream, kFp32, model.vocabulary, 1), 8 + t,
           fmt::format(R"("out_rows":{})", model.vocabulary));
  add_pass("norm_forward", "stream", stream, norm_forward(stream, true, false), 8 + 2 * t);
  add_pass("norm_backward", "stream", stream, norm_backward(stream, true, false), 12 + 2 * t);
  add_pass("head_norm_forward", "q", queries, head_norm_forward(queries, head, {}), 2 * t, head_size);
  add_pass("head_norm_backward", "q", queries, head_norm_backward(queries, head, false, {}), 3 * t, head_size);
  add_pass("rotary", "qk", rotated, rotary(rotated, head, head, false), 2 * t, head_size);
  add_pass("activation_forward", "silu", inner, activation_forward(inner, silu, 1, true), 3 * t);
  add_pass("activation_backward", "silu", inner, activation_backward(inner, silu, 1, false), 5 * t);
  const auto clamped = op::Activation::kClampedSwiglu;
  const std::string limit = R"("limit":1.5)";
  add_pass("activation_forward", "clamped_swiglu", inner, activation_forward(inner, clamped, 1, true), 3 * t, limit);
  add_pass("activation_backward", "clamped_swiglu", inner, activation_backward(inner, clamped, 1, false), 5 * t, limit);
  add_pass("merge_sinks", "out", queries, merge_sinks(queries, attention.heads), 2 * t, head_size);
  add_pass("sink_gradient", "out", queries, sink_gradient(queries, attention.heads), 2 * t, head_size);
  add_pass("logit_statistics", "chunk", logits, logit_statistics(logits.rows, logits.cols), 4);
  add_pass("logit_gradient", "chunk", logits, logit_gradient(logits, false), 4 + t);
  add_pass("divergence_statistics", "chunk", logits, divergence_statistics(logits.rows, logits.cols, {.beta = 1}), 8);
  add_pass("divergence_gradient", "chunk", logits, divergence_gradient(logits, false, {.beta = 1}), 8 + t);
  add_pass("sum_squares", "embedding", weights, sum_squares(1, weights.cols), 4);
  add_pass("adamw", "embedding", weights, adamw(dtype, weights.cols, 1), dtype == kFp32 ? 32 : 34);
  add_pass("adamw8", "embedding", weights, adamw8(dtype, weights.cols), dtype == kFp32 ? 20 : 22);
  return timings;
}

}  // namespace preftune::cases
