// The operations of a mixture of experts.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

op::Route make_route(Operands& operands, const Mixture& mixture) {
  const auto [tokens, experts, top_k, layout, ties, normalises] = mixture;
  const auto indices = [&](const char* name, int64_t rows, int64_t cols) {
    return operands.output(name, {DType::kInt32, rows, cols}, Accuracy::kExact);
  };
  return {{operands.output("probabilities", {kFp32, tokens, experts}), indices("top_k", tokens, top_k),
           indices("slots", tokens, top_k), indices("offsets", 1, experts + 1), indices("tokens", 1, tokens * top_k),
           operands.output("weights", {kFp32, 1, tokens * top_k}), normalises},
          operands.input("logits", {kFp32, tokens, experts},
                         [ties = ties](float draw) { return ties ? std::round(draw) : 2 * draw; })};
}

op::Routing routed(Operands& operands, const Mixture& mixture) {
  const op::Route op = make_route(operands, mixture);
  operands.backend().run(op);
  return op.routing;
}

void add_routing_cases(const Table& table, const Mixture& mixture) {
  const auto add = [&](const char* operation, const char* variant, Prepare prepare) {
    table.add(operation,
              fmt::format("{}x{}_of_{}{}{}", mixture.tokens, mixture.top_k, mixture.experts,
                          mixture.normalises ? "" : "_unnormalised", variant),
              mixture.layout, std::move(prepare));
  };
  for (const bool more : {false, true}) {
    add("route_backward", more ? "_balanced" : "", route_backward(table.dtype, mixture, more));
    add("combine", more ? "_weighted" : "", combine(table.dtype, mixture, 19, more));
  }
  if (mixture.experts > 2) add("combine", "_some_experts", combine(table.dtype, mixture, 24, true, true));
  if (table.dtype != kFp32) return;
  add("route", "", route(mixture));
  add("router_usage", "", router_usage(mixture));
}

int64_t all_rows(const GroupedShape& shape) { return std::accumulate(shape.rows.begin(), shape.rows.end(), 0); }
Range taken_groups(const GroupedShape& shape) { return {shape.left_out, std::ssize(shape.rows) - shape.left_out}; }

op::Groups groups_of(Operands& operands, const GroupedShape& shape) {
  std::vector<int32_t> offsets{0};
  std::partial_sum(shape.rows.begin(), shape.rows.end(), std::back_inserter(offsets));
  return {operands.integers("offsets", offsets), taken_groups(shape)};
}

// Unless the layout is dense, there are other rows between the matrices, as there are in a part of LoRA's A.
op::Stack stack_of(Operands& operands, const GroupedShape& shape, Shape one, Accuracy accuracy) {
  const int64_t gap = shape.layout == Layout::kDense ? 0 : 3;
  const int64_t count = taken_groups(shape).size();
  const Tensor all = operands.updated("stack", {one.dtype, count * (gap + one.rows), one.cols}, accuracy);
  return op::Stack::of(all, count).slice_rows({gap, gap + one.rows});
}

Tensor result_of(Operands& operands, const GroupedShape& shape, DType dtype, bool accumulate) {
  const Shape out{dtype, all_rows(shape), shape.n};
  return accumulate || shape.left_out > 0 ? operands.updated("out", out) : operands.output("out", out);
}

void add_grouped_cases(const Table& table, const GroupedShape& shape) {
  const DType dtype = table.dtype;
  const bool padded = shape.layout == Layout::kPadded;
  for (const bool transpose : {true, false}) {
    const std::string label = fmt::format("{}_{}", transpose ? "nt" : "nn", shape.label);
    const bool accumulate = transpose == padded;
    table.add("grouped_matmul", label, shape.layout, grouped_matmul(dtype, shape, dtype, transpose, accumulate));
    for (const DType narrow : {DType::kBf16, DType::kFp16}) {
      if (dtype != kFp32 || (narrow == DType::kFp16 && shape.left_out == 0)) continue;
      table.add("grouped_matmul", fmt::format("{}_from_{}", label, name_of(narrow)), shape.layout,
                grouped_matmul(dtype, shape, narrow, transpose, accumulate));
    }
    for (const WeightFormat format : kQuantisedFormats) {
      const int64_t global_cols = (transpose ? shape.k : shape.n) + (padded ? 45 : 0);
      table.add("grouped_quantised_matmul", label + format_label(format), shape.layout,
                grouped_quantised_matmul(dtype, shape, format, transpose, global_cols));
    }
  }
  table.add("grouped_gradient", shape.label, shape.layout, grouped_gradient(dtype, shape));
  table.add("add_bias", fmt::format("grouped_{}", shape.label), shape.layout, grouped_bias(dtype, shape));
  table.add("sum_rows", fmt::format("grouped_{}", shape.label), shape.layout, grouped_sum_rows(dtype, shape));
  table.add("grouped_dropout", shape.label, shape.layout, grouped_dropout(dtype, shape, 0.25F, padded));
}

}  // namespace

Prepare grouped_matmul(DType dtype, const GroupedShape& shape, DType weights, bool transpose, bool accumulate) {
  return [=](Operands& operands) {
    operands.note_product(dtype, shape.k);
    const Shape one{weights, transpose ? shape.n : shape.k, transpose ? shape.k : shape.n};
    return op::GroupedMatmul{result_of(operands, shape, dtype, accumulate),
                             operands.input("in", {dtype, all_rows(shape), shape.k}),
                             stack_of(operands, shape, one, Accuracy::kExact),
                             groups_of(operands, shape),
                             transpose,
                             accumulate};
  };
}

Prepare grouped_quantised_matmul(DType dtype, const GroupedShape& shape, WeightFormat format, bool transpose,
                                 int64_t global_cols) {
  return [=](Operands& operands) {
    operands.note_product(dtype, shape.k);
    const int64_t rows = transpose ? shape.n : shape.k;
    const int64_t cols = transpose ? shape.k : shape.n;
    const int64_t each = rows % 2 == 0 ? 2 : 1;
    const int64_t bands = each * taken_groups(shape).size();
    // Every other band starts further down its matrix, as a fused module's second half does, and at its last columns.
    const int64_t further = (rows + 1) * global_cols - cols;
    std::vector<int32_t> first_indices(bands);
    for (int64_t band = 1; band < bands; band += 2) first_indices[band] = static_cast<int32_t>(further);
    return op::GroupedQuantisedMatmul{
        result_of(operands, shape, dtype, false),
        operands.input("in", {dtype, all_rows(shape), shape.k}),
        {quantised_matrix(operands, format, bands * (rows / each), cols, {bands > 1 ? further : 0, global_cols}, bands),
         rows / each, operands.integers("first_indices", first_indices)},
        groups_of(operands, shape),
        transpose};
  };
}

Prepare grouped_gradient(DType dtype, const GroupedShape& shape) {
  return [=](Operands& operands) {
    operands.note_product(dtype, std::ranges::max(shape.rows));
    return op::GroupedGradient{stack_of(operands, shape, {kFp32, shape.n, shape.k}, Accuracy::kFp32),
                               operands.input("out_gradient", {dtype, all_rows(shape), shape.n}),
                               operands.input("in", {dtype, all_rows(shape), shape.k}), groups_of(operands, shape)};
  };
}

Prepare grouped_bias(DType dtype, const GroupedShape& shape) {
  return [=](Operands& operands) {
    return op::AddBias{result_of(operands, shape, dtype, true),
                       operands.input("bias", {kFp32, taken_groups(shape).size(), shape.n}),
                       groups_of(operands, shape).bounds()};
  };
}

Prepare grouped_sum_rows(DType dtype, const GroupedShape& shape) {
  return [=](Operands& operands) {
    return op::SumRows{operands.updated("out", {kFp32, taken_groups(shape).size(), shape.n}),
                       operands.input("in", {dtype, all_rows(shape), shape.n}), groups_of(operands, shape).bounds()};
  };
}

Prepare grouped_dropout(DType dtype, const GroupedShape& shape, float rate, bool accumulate) {
  return [=](Operands& operands) {
    constexpr int32_t kKeys = 11;
    const int64_t rows = all_rows(shape);
    std::vector<int32_t> tokens(rows);
    for (int32_t row = 0; row < rows; ++row) tokens[row] = row * 7 % kKeys;
    return op::GroupedDropout{
        {result_of(operands, shape, dtype, accumulate), operands.input("in", {dtype, rows, shape.n}),
         operands.random_bits("row_keys", 1, kKeys), 0, 24, rate, accumulate},
        operands.integers("tokens", tokens),
        operands.random_bits("seeds", 1, taken_groups(shape).size()),
        groups_of(operands, shape)};
  };
}

Prepare route(Mixture mixture) {
  return [=](Operands& operands) { return make_route(operands, mixture); };
}

Prepare route_backward(DType dtype, Mixture mixture, bool balanced) {
  return [=](Operands& operands) {
    return op::RouteBackward{
        operands.output("logit_gradients", {dtype, mixture.tokens, mixture.experts}),
        operands.input("weight_gradients", {kFp32, 1, mixture.tokens * mixture.top_k}),
        balanced ? operands.input("probability_gradients", {kFp32, mixture.tokens, mixture.experts}) : Tensor{},
        routed(operands, mixture)};
  };
}

Prepare combine(DType dtype, Mixture mixture, int64_t width, bool weighted, bool some_experts) {
  return [=](Operands& operands) {
    const op::Routing routing = routed(operands, mixture);
    return op::Combine{operands.output("out", {dtype, mixture.tokens, width}),
                       operands.input("in", {dtype, mixture.tokens * mixture.top_k, width}),
                       routing.slots,
                       weighted ? routing.weights : Tensor{},
                       {routing.offsets, some_experts ? Range{1, mixture.experts - 1} : Range{0, mixture.experts}}};
  };
}

Prepare router_usage(Mixture mixture) {
  return [=](Operands& operands) {
    const auto end = static_cast<int32_t>(mixture.tokens);
    const Shape sums{kFp32, 3, mixture.experts};
    return op::RouterUsage{
        operands.updated("picked", sums), operands.updated("probability", sums),
        operands.integers("run_offsets", std::vector{0, end / 7, end / 7, end - end / 9}),
        operands.input("shares", {kFp32, 1, mixture.tokens}, [](float draw) { return std::abs(draw); }),
        routed(operands, mixture)};
  };
}

void add_expert_cases(const Table& table) {
  using enum Layout;
  for (const Mixture& mixture : {Mixture{0, 8, 2},
                                 {1, 1, 1},
                                 {37, 8, 2, kPadded, true},
                                 {9, 5, 5, kMisaligned},
                                 {70, 67, 6},
                                 {37, 8, 2, kPadded, true, false},
                                 {9, 5, 5, kDense, false, false}})
    add_routing_cases(table, mixture);
  if (table.dtype == kFp32) {
    for (const Mixture& mixture :
         {Mixture{1100, 4, 2}, {19, 512, 10, kDense, false, false}, {3, 600, 40, kDense, true}})
      add_routing_cases(table, mixture);
    table.add("route", "4200x1_of_3", kDense, route({4200, 3, 1}));  // Long enough for the GPU's longer chunks.
  }

  std::vector<int32_t> many(512);
  many[3] = many[63] = many[64] = many[511] = 2;
  for (const GroupedShape& shape : {GroupedShape{"no_rows", {0, 0}, 8, 8},
                                    {"no_columns", {2, 3}, 0, 8},
                                    {"nothing_to_sum", {2, 3}, 8, 0},
                                    {"few_rows", {1, 0, 17, 2}, 72, 408},
                                    {"whole_runs", {40, 19}, 96, 160},
                                    {"one_token", {0, 1, 0, 0, 1}, 64, 288},
                                    {"several_tiles", {131, 0, 5}, 136, 104, kPadded},
                                    {"some_groups", {3, 66, 9, 4}, 72, 16, kDense, 1},
                                    {"odd_extents", {70, 3}, 67, 21, kPadded},
                                    {"misaligned", {2, 5, 0, 3}, 8, 16, kMisaligned, 1},
                                    {"two_bands", {150, 1, 0, 0, 0, 0, 0, 0, 0, 0}, 72, 8},
                                    {"many_groups", many, 8, 8}}) {
    add_grouped_cases(table, shape);
  }
}

}  // namespace preftune::cases
