#include "nn/matmul.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace preftune::nn {
namespace {

constexpr int64_t kTileValues = int64_t{1} << 22;

bool is_in_compute_type(const Device& device, const params::Parameter& weight) {
  return !weight.quantised && weight.value.dtype == device.compute_type();
}

// The weight's part of its parameter's value or gradient.
op::Stack matrices_of(const Weight& weight, const Tensor& all) {
  const op::Stack stack = op::Stack::of(all, weight.groups == nullptr ? 1 : weight.groups->count());
  return weight.outputs ? stack.slice_rows(*weight.outputs) : stack;
}

// Calls use(rows, tile) with runs of a plain matrix's rows in the compute type.
template <class Use>
void for_each_tile(Device& device, const Weight& weight, const Use& use) {
  if (is_in_compute_type(device, weight.parameter)) {
    const Tensor matrix = matrices_of(weight, weight.parameter.value).first;
    return use(Range{0, matrix.rows}, matrix);
  }
  const params::Placement& placement = weight.parameter.placement;
  // A 16-bit sum over tiles would be rounded after each, so only fp32 has more than one.
  const int64_t height = device.compute_type() == DType::kFp32
                             ? std::max<int64_t>(1, kTileValues / std::max<int64_t>(1, placement.cols))
                             : placement.rows;
  Range rows;
  do {
    rows = {rows.end, std::min(placement.rows, rows.end + height)};
    const Buffer tile = device.activations(rows.size(), placement.cols);
    expand_rows(device, tile, weight.parameter, rows);
    use(rows, tile);
  } while (rows.end < placement.rows);
}

// The grouped operations read every format where it lies.
void multiply_stack(Device& device, const Tensor& out, const Tensor& in, const Weight& weight, bool transpose,
                    Write write) {
  const params::Parameter& parameter = weight.parameter;
  if (!parameter.quantised) {
    return device.run(op::GroupedMatmul{out, in, matrices_of(weight, parameter.value), *weight.groups, transpose,
                                        write == Write::kAdd});
  }
  const auto& parts = parameter.quantised->parts();
  if (parts.empty()) return device.run(op::Zero{out});  // This rank's share of every expert is empty.
  device.run(op::GroupedQuantisedMatmul{out, in, parts.front().stack, *weight.groups, transpose});
}

void require_possible(const Device& device, const Weight& weight, Write write) {
  require(is_in_compute_type(device, weight.parameter) || (!weight.outputs && write == Write::kOverwrite),
          "a matmul that adds, or takes some of a weight's rows, has the weight in the compute type");
}

}  // namespace

bool multiplies_codes(const params::Parameter& weight, int64_t rows) {
  return weight.quantised && rows <= op::QuantisedMatmul::kMostRows && weight.placement.cols > 0;
}

void expand_rows(Device& device, const Tensor& tile, const params::Parameter& weight, Range rows) {
  if (!weight.quantised) return device.run(op::Copy{tile, weight.value.slice_rows(rows)});
  for (const params::QuantisedWeight::Part& part : weight.quantised->parts()) {
    const Range both = intersect(part.rows, rows);
    if (both.empty()) continue;
    device.run(op::Dequantize{tile.slice_rows(both.shifted(-rows.begin)),
                              part.matrix().slice_rows(both.shifted(-part.rows.begin))});
  }
}

void linear_forward(Device& device, const Tensor& out, const Tensor& in, const Weight& weight, Write write,
                    const Tensor& bias) {
  require_possible(device, weight, write);
  if (weight.groups != nullptr) return multiply_stack(device, out, in, weight, true, write);
  if (multiplies_codes(weight.parameter, in.rows)) {
    for (const params::QuantisedWeight::Part& part : weight.parameter.quantised.value().parts())
      device.run(op::QuantisedMatmul{out.slice_cols(part.rows), in, part.matrix()});
    if (!bias.empty()) device.run(op::AddBias{out, bias});
    return;
  }
  for_each_tile(device, weight, [&](Range rows, const Tensor& tile) {
    device.run(op::Matmul{.out = out.slice_cols(rows),
                          .a = in,
                          .b = tile,
                          .transpose_b = true,
                          .accumulate = write == Write::kAdd,
                          .bias = bias.empty() ? bias : bias.slice_cols(rows)});
  });
}

void linear_dgrad(Device& device, const Tensor& in_gradient, const Tensor& out_gradient, const Weight& weight,
                  Write write) {
  require_possible(device, weight, write);
  if (weight.groups != nullptr) return multiply_stack(device, in_gradient, out_gradient, weight, false, write);
  for_each_tile(device, weight, [&](Range rows, const Tensor& tile) {
    device.run(op::Matmul{.out = in_gradient,
                          .a = out_gradient.slice_cols(rows),
                          .b = tile,
                          .accumulate = write == Write::kAdd || rows.begin > 0});
  });
}

void linear_wgrad(Device& device, const Weight& weight, const params::Parameter* bias, const Tensor& in,
                  const Tensor& out_gradient) {
  if (weight.parameter.role != params::Role::kTrained) return;
  const op::Stack gradients = matrices_of(weight, weight.parameter.gradient);
  if (weight.groups != nullptr) {
    device.run(op::GroupedGradient{gradients, out_gradient, in, *weight.groups});
  } else {
    const bool adds = !std::exchange(weight.parameter.gradient_is_undefined, false);
    device.run(op::Matmul{.out = gradients.first, .a = out_gradient, .b = in, .transpose_a = true, .accumulate = adds});
  }
  if (bias != nullptr) device.run(op::SumRows{bias->gradient, out_gradient});
}

}  // namespace preftune::nn
