#include "operations/timings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "cases/builders.h"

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

// A token picks two experts of the eight.
constexpr int64_t kExperts = 8;
constexpr int64_t kPicks = 2;

op::Groups equal_groups(Operands& operands, int64_t rows_each) {
  std::vector<int32_t> offsets(kExperts + 1);
  for (int64_t expert = 0; expert <= kExperts; ++expert) offsets[expert] = static_cast<int32_t>(expert * rows_each);
  return {operands.integers("offsets", offsets)};
}

// The three products of one projection in a mixture of experts, each of which has an equal share of the rows.
std::vector<Timing> expert_timings(DType dtype, int64_t rows_each, int64_t n, int64_t k) {
  const int64_t rows = kExperts * rows_each;
  const auto weights = [=](Operands& operands, DType type) {
    const Tensor all = operands.updated("weights", {type, kExperts * n, k});
    std::vector<Tensor> parts(kExperts);
    for (int64_t expert = 0; expert < kExperts; ++expert)
      parts[expert] = all.slice_rows(split(all.rows, kExperts, expert));
    return operands.keep(parts);
  };
  const auto product = [=](bool forward) -> Prepare {
    return [=](Operands& operands) {
      return op::GroupedMatmul{operands.output("out", {dtype, rows, forward ? n : k}),
                               operands.input("in", {dtype, rows, forward ? k : n}), weights(operands, dtype),
                               equal_groups(operands, rows_each), forward};
    };
  };
  const Prepare gradient = [=](Operands& operands) {
    return op::GroupedGradient{weights(operands, kFp32), operands.input("out_gradient", {dtype, rows, n}),
                               operands.input("in", {dtype, rows, k}), equal_groups(operands, rows_each)};
  };
  const auto timing = [&](const char* operation, const char* label, Prepare prepare, int64_t weight_bytes) {
    const std::string sizes =
        fmt::format(R"({{"experts":{},"rows":{},"n":{},"k":{},"product":"{}"}})", kExperts, rows_each, n, k, label);
    return timing_of(operation, dtype, label, {std::move(prepare), sizes}, 2.0 * rows * n * k,
                     rows * (n + k) * size_of(dtype) + kExperts * n * k * weight_bytes);
  };
  return {timing("grouped_matmul", "forward", product(true), size_of(dtype)),
          timing("grouped_matmul", "input_gradient", product(false), size_of(dtype)),
          timing("grouped_gradient", "weight_gradient", gradient, 8)};
}

// All else that a mixture of experts does.
std::vector<Timing> routing_timings(DType dtype, int64_t tokens, int64_t hidden) {
  const int64_t slots = tokens * kPicks;
  const auto route = [=](Operands& operands) {
    const auto indices = [&](const char* name, int64_t rows, int64_t cols) {
      return operands.output(name, {DType::kInt32, rows, cols});
    };
    return op::Route{{operands.output("probabilities", {kFp32, tokens, kExperts}), indices("picks", tokens, kPicks),
                      indices("slots", tokens, kPicks), indices("offsets", 1, kExperts + 1),
                      indices("tokens", 1, slots), operands.output("weights", {kFp32, 1, slots})},
                     operands.input("logits", {kFp32, tokens, kExperts})};
  };
  const auto routed = [=](Operands& operands) {
    const op::Route operation = route(operands);
    operands.backend().run(operation);
    return operation.routing;
  };
  const Prepare backward = [=](Operands& operands) {
    return op::RouteBackward{operands.output("logit_gradients", {dtype, tokens, kExperts}),
                             operands.input("weight_gradients", {kFp32, 1, slots}), Tensor{}, routed(operands)};
  };
  const Prepare usage = [=](Operands& operands) {
    return op::RouterUsage{operands.updated("picked", {kFp32, 1, kExperts}),
                           operands.updated("probability", {kFp32, 1, kExperts}),
                           operands.integers("run_offsets", std::vector{0, static_cast<int32_t>(tokens)}),
                           operands.input("shares", {kFp32, 1, tokens}), routed(operands)};
  };
  const Prepare sum = [=](Operands& operands) {
    const op::Routing routing = routed(operands);
    return op::SumSlots{operands.output("out", {dtype, tokens, hidden}), operands.input("in", {dtype, slots, hidden}),
                        routing.slots, routing.weights};
  };
  const Prepare drop = [=](Operands& operands) {
    const op::Routing routing = routed(operands);
    return op::GroupedDropout{
        {operands.output("out", {dtype, slots, hidden}), operands.input("in", {dtype, slots, hidden}),
         operands.random_bits("row_keys", 1, tokens), 0, 0, 0.05F, false},
        routing.tokens,
        operands.keep(std::vector<uint32_t>(kExperts)),
        {routing.offsets}};
  };
  const std::string sizes =
      sizes_of({dtype, tokens, hidden}, fmt::format(R"("experts":{},"picks":{})", kExperts, kPicks));
  const auto timing = [&](const char* operation, Prepare prepare, int64_t bytes) {
    return timing_of(operation, dtype, "experts", {std::move(prepare), sizes}, 0, bytes);
  };
  const int64_t t = size_of(dtype);
  return {timing("route", route, 8 * tokens * kExperts + 16 * slots),
          timing("route_backward", backward, t * tokens * kExperts + 16 * slots),
          timing("router_usage", usage, 4 * (tokens * (kExperts + 1) + slots)),
          timing("sum_slots", sum, t * (tokens + slots) * hidden),
          timing("grouped_dropout", drop, 2 * t * slots * hidden)};
}

// A draw from the whole vocabulary, and one round of the search for top-k's or top-p's threshold.
std::vector<Timing> sampling_timings(DType dtype, Shape logits) {
  const Prepare draw = [=](Operands& operands) {
    return op::LogitDraw{operands.output("out", {kFp32, logits.rows, op::LogitDraw::kColumns}),
                         {operands.input("logits", logits)},
                         operands.random_bits("keys", logits.rows, 2)};
  };
  const Prepare tally = [=](Operands& operands) {
    const Shape out{kFp32, logits.rows, op::LogitTally::kThresholds};
    const auto ascending = [next = 0](float) mutable {
      return static_cast<float>(next++ % op::LogitTally::kThresholds) / 4;
    };
    return op::LogitTally{operands.output("counts", out),
                          operands.output("masses", out),
                          {operands.input("logits", logits)},
                          operands.input("thresholds", out, ascending),
                          operands.input("largest", {kFp32, 1, logits.rows}, [](float) { return 10.0F; })};
  };
  const std::string label = fmt::format("decode_{}_rows", logits.rows);
  const int64_t bytes = 4 * logits.rows * logits.cols;
  return {timing_of("logit_draw", dtype, label, {draw, sizes_of(logits)}, 0, bytes),
          timing_of("logit_tally", dtype, label, {tally, sizes_of(logits)}, 0, bytes)};
}

std::string attention_sizes(const AttentionShape& shape, const std::string& more) {
  return fmt::format(R"({{"heads":{},"kv_heads":{},"head_size":{},{}}})", shape.heads, shape.heads / shape.group_size,
                     shape.head_size, more);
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
  add_all(expert_timings(dtype, tokens * kPicks / kExperts, model.intermediate, model.hidden));
  add_all(routing_timings(dtype, tokens, model.hidden));
  const std::string pairs = attention_sizes(attention, fmt::format(R"("pairs":{})", model.pairs));
  add("attention_forward", "pairs", {attention_forward(dtype, attention), pairs}, 4 * scores * q,
      2 * tokens * (q + kv) * t);
  add("attention_backward", "pairs", {attention_backward(dtype, attention), pairs}, 8 * scores * q,
      4 * tokens * (q + kv) * t);

  // Decoding. Only the head's weight is too large for a CPU's cache, as all of a model's weights are together.
  for (const int32_t rows : {1, 8, 16, 32}) {
    add_product(fmt::format("decode_head_{}_rows", rows),
                {rows, model.vocabulary, model.hidden, false, true, false, true});
  }
  for (const int32_t rows : {1, 8}) {
    const Product p{rows, 2 * model.intermediate, model.hidden};
    add("quantised_matmul", fmt::format("decode_{}_rows", rows), {quantised_matmul(dtype, p, {0, p.k}, true), "{}"},
        2.0 * p.m * p.n * p.k, p.n * p.k * 33 / 64 + p.m * (p.n + p.k) * t);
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
  add_pass("dequantize", "gate_up", gate_up, dequantize(gate_up, {0, model.hidden}, false), t + 0.5 + 4.0 / 64);
  add_pass("dequantize", "gate_up_double", gate_up, dequantize(gate_up, {0, model.hidden}, true), t + 0.5 + 1.0 / 64);
  add_pass("dequantize", "gate_up_odd_phases", gate_up, dequantize(gate_up, {1, model.hidden + 1}, true),
           t + 0.5 + 1.0 / 64);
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
  add_pass("logit_statistics", "chunk", logits, logit_statistics(logits.rows, logits.cols), 4);
  add_pass("logit_gradient", "chunk", logits, logit_gradient(logits, false), 4 + t);
  add_pass("sum_squares", "embedding", weights, sum_squares(1, weights.cols), 4);
  add_pass("adamw", "embedding", weights, adamw(dtype, weights.cols, 1), dtype == kFp32 ? 32 : 34);
  add_pass("adamw8", "embedding", weights, adamw8(dtype, weights.cols), dtype == kFp32 ? 20 : 22);
  return timings;
}

}  // namespace preftune::cases
