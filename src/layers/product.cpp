#include "layers/product.h"

namespace preftune {
namespace {

// Calls `use` with runs of the weight's rows in the compute type.
template <class Use>
void for_each_tile(Device& device, const Parameter& weight, const Use& use) {
  const Placement& placement = weight.placement;
  const Range all{0, placement.rows};
  if (weight.role == Role::kQuantised) {
    const Buffer whole = device.activations(placement.rows, placement.cols);
    for (size_t i = 0; i < weight.codes.size(); ++i) {
      op::Dequantize op = weight.codes[i];
      op.out = view_of(whole, placement.slices[i].local);
      if (!op.out.empty()) device.run(op);
    }
    use(all, whole);
  } else if (weight.value.dtype == device.compute_type()) {
    use(all, weight.value);
  } else {
    for (const Range rows : staging_runs(all, placement.cols)) {
      const Buffer wide = device.activations(rows.size(), placement.cols);
      device.run(op::Copy{wide, weight.value.slice_rows(rows)});
      use(rows, wide);
    }
  }
}

}  // namespace

void multiply(Device& device, const Tensor& out, const Tensor& in, const Parameter& weight) {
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
