// The operations of a mixture of experts.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cases/builders.h"
#include "cases/table.h"

namespace preftune::cases {
namespace {

op::Route make_route(Operands& operands, const Mixture& mixture) {
  const auto [tokens, experts, picks, layout, ties] = mixture;
  const auto indices = [&](const char* name, int64_t rows, int64_t cols) {
    return operands.output(name, {DType::kInt32, rows, cols}, Accuracy::kExact);
  };
  return {{operands.output("probabilities", {kFp32, tokens, experts}), indices("picks", tokens, picks),
           indices("slots", tokens, picks), indices("offsets", 1, experts + 1), indices("tokens", 1, tokens * picks),
           operands.output("weights", {kFp32, 1, tokens * picks})},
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
    table.add(operation, fmt::format("{}x{}_of_{}{}", mixture.tokens, mixture.picks, mixture.experts, variant),
              mixture.layout, std::move(prepare));
  };
  for (const bool more : {false, true}) {
    add("route_backward", more ? "_balanced" : "", route_backward(table.dtype, mixture, more));
    add("sum_slots", more ? "_weighted" : "", sum_slots(table.dtype, mixture, 19, more));
  }
  if (table.dtype != kFp32) return;
  add("route", "", route(mixture));
  add("router_usage", "", router_usage(mixture));
}

struct GroupedShape {
  const char* label;
  std::vector<int32_t> rows;  // Of each group.
  int64_t n = 0;
  int64_t k = 0;
  Layout layout = Layout::kDense;
  int left_out = 0;  // Groups at each end.

  int64_t all_rows() const { return std::accumulate(rows.begin(), rows.end(), 0); }
  int64_t taken() const { return std::ssize(rows) - 2 * int64_t{left_out}; }

  op::Groups groups(Operands& operands) const {
    std::vector<int32_t> offsets{0};
    std::partial_sum(rows.begin(), rows.end(), std::back_inserter(offsets));
    return {operands.integers("offsets", offsets), left_out};
  }

  // The last group's comes first in memory.
  std::span<const Tensor> cut(Operands& operands, const Tensor& all) const {
    std::vector<Tensor> parts;
    for (int64_t group = taken(); group-- > 0;) parts.push_back(all.slice_rows(split(all.rows, taken(), group)));
    return operands.keep(parts);
  }

  Tensor result(Operands& operands, DType dtype, bool accumulate) const {
    const Shape shape{dtype, all_rows(), n};
    return accumulate || left_out > 0 ? operands.updated("out", shape) : operands.output("out", shape);
  }
};

void add_grouped_cases(const Table& table, const GroupedShape& shape) {
  const DType dtype = table.dtype;
  const int64_t rows = shape.all_rows();
  for (const bool transpose : {true, false}) {
    const bool accumulate = transpose == (shape.layout == Layout::kPadded);
    table.add("grouped_matmul", fmt::format("{}_{}", transpose ? "nt" : "nn", shape.label), shape.layout,
              [=](Operands& operands) {
                operands.note_product(dtype, shape.k);
                const Shape weights{dtype, shape.taken() * (transpose ? shape.n : shape.k),
                                    transpose ? shape.k : shape.n};
                return op::GroupedMatmul{shape.result(operands, dtype, accumulate),
                                         operands.input("in", {dtype, rows, shape.k}),
                                         shape.cut(operands, operands.input("weights", weights)),
                                         shape.groups(operands),
                                         transpose,
                                         accumulate};
              });
  }
  table.add("grouped_gradient", shape.label, shape.layout, [=](Operands& operands) {
    operands.note_product(dtype, std::ranges::max(shape.rows));
    return op::GroupedGradient{
        shape.cut(operands, operands.updated("gradients", {kFp32, shape.taken() * shape.n, shape.k})),
        operands.input("out_gradient", {dtype, rows, shape.n}), operands.input("in", {dtype, rows, shape.k}),
        shape.groups(operands)};
  });
  table.add("grouped_dropout", shape.label, shape.layout, [=](Operands& operands) {
    constexpr int32_t kKeys = 11;
    std::vector<int32_t> tokens(rows);
    for (int32_t row = 0; row < rows; ++row) tokens[row] = row * 7 % kKeys;
    std::vector<uint32_t> seeds(shape.taken());
    std::iota(seeds.begin(), seeds.end(), 5);
    const bool accumulate = shape.layout == Layout::kPadded;
    return op::GroupedDropout{{shape.result(operands, dtype, accumulate), operands.input("in", {dtype, rows, shape.n}),
                               operands.random_bits("row_keys", 1, kKeys), 0, 24, 0.25F, accumulate},
                              operands.integers("tokens", tokens),
                              operands.keep(seeds),
                              shape.groups(operands)};
  });
}

}  // namespace

Prepare route(Mixture mixture) {
  return [=](Operands& operands) { return make_route(operands, mixture); };
}

Prepare route_backward(DType dtype, Mixture mixture, bool balanced) {
  return [=](Operands& operands) {
    return op::RouteBackward{
        operands.output("logit_gradients", {dtype, mixture.tokens, mixture.experts}),
        operands.input("weight_gradients", {kFp32, 1, mixture.tokens * mixture.picks}),
        balanced ? operands.input("probability_gradients", {kFp32, mixture.tokens, mixture.experts}) : Tensor{},
        routed(operands, mixture)};
  };
}

Prepare sum_slots(DType dtype, Mixture mixture, int64_t width, bool weighted) {
  return [=](Operands& operands) {
    const op::Routing routing = routed(operands, mixture);
    return op::SumSlots{operands.output("out", {dtype, mixture.tokens, width}),
                        operands.input("in", {dtype, mixture.tokens * mixture.picks, width}), routing.slots,
                        weighted ? routing.weights : Tensor{}};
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
  for (const Mixture& mixture :
       {Mixture{0, 8, 2}, {1, 1, 1}, {37, 8, 2, kPadded, true}, {9, 5, 5, kMisaligned}, {70, 67, 6}})
    add_routing_cases(table, mixture);
  if (table.dtype == kFp32) add_routing_cases(table, {1100, 4, 2});

  std::vector<int32_t> many(67);
  many[3] = many[63] = many[64] = many[66] = 2;
  for (const GroupedShape& shape : {GroupedShape{"no_rows", {0, 0}, 8, 8},
                                    {"no_columns", {2, 3}, 0, 8},
                                    {"nothing_to_sum", {2, 3}, 8, 0},
                                    {"few_rows", {1, 0, 17, 2}, 72, 408},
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
