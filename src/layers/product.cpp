#include "layers/product.h"

#include <algorithm>

namespace preftune {
namespace {

constexpr int64_t kTileValues = int64_t{1} << 22;

void dequantize_rows(Device& device, const Tensor& tile, const Parameter& weight, Range rows) {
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

// Calls `use` with runs of the weight's rows in the compute type.
template <class Use>
void for_each_tile(Device& device, const Parameter& weight, const Use& use) {
  const Placement& placement = weight.placement;
  const Range all{0, placement.rows};
  const bool quantised = weight.role == Role::kQuantised;
  if (!quantised && weight.value.dtype == device.compute_type()) {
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

}  // namespace

void multiply(Device& device, const Tensor& out, const Tensor& in, const Parameter& weight) {
  if (weight.role == Role::kQuantised && in.rows <= op::QuantisedMatmul::kMostRows && in.cols > 0) {
    for (size_t i = 0; i < weight.codes.size(); ++i) {
      const Range rows = weight.placement.slices[i].local.rows;
      if (!rows.empty()) device.run(op::QuantisedMatmul{out.slice_cols(rows), in, weight.codes[i].op});
    }
    return;
  }
  for_each_tile(device, weight, [&](Range rows, const Tensor& tile) {
    device.run(op::Matmul{.out = out.slice_cols(rows), .a = in, .b = tile, .transpose_b = true});
  });
}

void multiply_back(Device& device, const Tensor& in_gradient, const Tensor& out_gradient, const Parameter& weight) {
  for_each_tile(device, weight, [&](Range rows, const Tensor& tile) {
    device.run(
        op::Matmul{.out = in_gradient, .a = out_gradient.slice_cols(rows), .b = tile, .accumulate = rows.begin > 0});
  });
}

void add_gradients(Device& device, const Parameter& weight, const Parameter* bias, const Tensor& in,
                   const Tensor& out_gradient) {
  if (weight.role != Role::kTrained) return;
  device.run(op::Matmul{.out = weight.gradient, .a = out_gradient, .b = in, .transpose_a = true, .accumulate = true});
  if (bias != nullptr) device.run(op::SumRows{bias->gradient, out_gradient});
}

}  // namespace preftune
