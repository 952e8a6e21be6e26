#include "nn/matmul.h"

#include <algorithm>

namespace preftune::nn {
namespace {

constexpr int64_t kTileValues = int64_t{1} << 22;

void dequantize_rows(Device& device, const Tensor& tile, const params::Parameter& weight, Range rows) {
  for (size_t i = 0; i < weight.codes.size(); ++i) {
    const Box local = weight.placement.slices[i].local;
    const Box part{intersect(local.rows, rows), local.cols};
    if (part.size() == 0) continue;
    const Range in_slice = part.rows.shifted(-local.rows.begin);
    op::Dequantize op = weight.codes[i].op;
    op.out = view_of(tile, {part.rows.shifted(-rows.begin), part.cols});
    op.codes = op.codes.slice_rows(in_slice);
    op.scales = op.scales.slice_rows(in_slice);
    op.first_index += in_slice.begin * op.global_cols;
    device.run(op);
  }
}

bool is_ready(const Device& device, const params::Parameter& weight) {
  return weight.role != params::Role::kQuantised && weight.value.dtype == device.compute_type();
}

// Calls `use` with runs of the weight's rows in the compute type.
template <class Use>
void for_each_tile(Device& device, const params::Parameter& weight, const Use& use) {
  const params::Placement& placement = weight.placement;
  const Range all{0, placement.rows};
  const bool quantised = weight.role == params::Role::kQuantised;
  if (is_ready(device, weight)) {
    use(all, weight.value);
    return;
  }
  // A 16-bit sum over tiles would be rounded after each, so only fp32 has more than one.
  const int64_t height = device.compute_type() == DType::kFp32
                             ? std::max<int64_t>(1, kTileValues / std::max<int64_t>(1, placement.cols))
                             : all.end;
  Range rows;
  do {
    rows = {rows.end, std::min(all.end, rows.end + height)};
    const Buffer tile = device.activations(rows.size(), placement.cols);
    if (quantised) {
      dequantize_rows(device, tile, weight, rows);
    } else {
      device.run(op::Copy{tile, weight.value.slice_rows(rows)});
    }
    use(rows, tile);
  } while (rows.end < all.end);
}

// The same for experts: all at once, or one by one where they must be expanded.
template <class Use>
void for_each_tile(Device& device, const ExpertWeights& weights, const op::Groups& groups, const Use& use) {
  if (const Range all{0, weights.front()->placement.rows}; is_ready(device, *weights.front())) {
    use(all, rows_of(weights, &params::Parameter::value, all), groups);
    return;
  }
  for (int i = 0; i < std::ssize(weights); ++i) {
    if (device.backend().info().host_memory && groups.rows_of(i).empty()) continue;
    for_each_tile(device, *weights[i], [&](Range rows, const Tensor& tile) {
      use(rows, std::span(&tile, 1), op::Groups{groups.offsets, groups.first + i});
    });
  }
}

void multiply_codes(Device& device, const Tensor& out, const Tensor& in, const params::Parameter& weight,
                    const Tensor& only_rows) {
  for (size_t i = 0; i < weight.codes.size(); ++i) {
    const Range rows = weight.placement.slices[i].local.rows;
    if (!rows.empty()) device.run(op::QuantisedMatmul{out.slice_cols(rows), in, weight.codes[i].op, only_rows});
  }
}

}  // namespace

void linear_forward(Device& device, const Tensor& out, const Tensor& in, const params::Parameter& weight) {
  if (weight.role == params::Role::kQuantised && in.rows <= op::QuantisedMatmul::kMostRows && in.cols > 0) {
    multiply_codes(device, out, in, weight, {});
    return;
  }
  for_each_tile(device, weight, [&](Range rows, const Tensor& tile) {
    device.run(op::Matmul{.out = out.slice_cols(rows), .a = in, .b = tile, .transpose_b = true});
  });
}

void linear_dgrad(Device& device, const Tensor& in_gradient, const Tensor& out_gradient,
                  const params::Parameter& weight) {
  for_each_tile(device, weight, [&](Range rows, const Tensor& tile) {
    device.run(
        op::Matmul{.out = in_gradient, .a = out_gradient.slice_cols(rows), .b = tile, .accumulate = rows.begin > 0});
  });
}

void linear_wgrad(Device& device, const params::Parameter& weight, const params::Parameter* bias, const Tensor& in,
                  const Tensor& out_gradient) {
  if (weight.role != params::Role::kTrained) return;
  device.run(op::Matmul{.out = weight.gradient, .a = out_gradient, .b = in, .transpose_a = true, .accumulate = true});
  if (bias != nullptr) device.run(op::SumRows{bias->gradient, out_gradient});
}

void linear_forward(Device& device, const Tensor& out, const Tensor& in, const ExpertWeights& weights,
                    const op::Groups& groups) {
  const bool few_rows = groups.usual_rows(in.rows, 1) <= op::QuantisedMatmul::kMostRows;
  if (weights.front()->role == params::Role::kQuantised && few_rows && in.cols > 0) {
    for (int i = 0; i < std::ssize(weights); ++i)
      multiply_codes(device, out, in, *weights[i], groups.offsets.slice_cols(Range{0, 2}.shifted(groups.first + i)));
    return;
  }
  for_each_tile(device, weights, groups, [&](Range rows, std::span<const Tensor> tiles, const op::Groups& some) {
    device.run(
        op::GroupedMatmul{.out = out.slice_cols(rows), .in = in, .weights = tiles, .groups = some, .transpose = true});
  });
}

void linear_dgrad(Device& device, const Tensor& in_gradient, const Tensor& out_gradient, const ExpertWeights& weights,
                  const op::Groups& groups) {
  for_each_tile(device, weights, groups, [&](Range rows, std::span<const Tensor> tiles, const op::Groups& some) {
    device.run(op::GroupedMatmul{.out = in_gradient,
                                 .in = out_gradient.slice_cols(rows),
                                 .weights = tiles,
                                 .groups = some,
                                 .accumulate = rows.begin > 0});
  });
}

void linear_wgrad(Device& device, const ExpertWeights& weights, const op::Groups& groups, const Tensor& in,
                  const Tensor& out_gradient) {
  if (weights.front()->role != params::Role::kTrained) return;
  device.run(op::GroupedGradient{rows_of(weights, &params::Parameter::gradient, {0, out_gradient.cols}), out_gradient,
                                 in, groups});
}

std::vector<Tensor> rows_of(const ExpertWeights& weights, Tensor params::Parameter::* tensor, Range rows) {
  std::vector<Tensor> parts;
  parts.reserve(weights.size());
  for (const params::Parameter* weight : weights) parts.push_back((weight->*tensor).slice_rows(rows));
  return parts;
}

}  // namespace preftune::nn
