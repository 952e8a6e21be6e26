// The host can read where the groups lie, so each is an ordinary operation on its rows. A weight that is quantised, or
// narrower than the product, is expanded a tile at a time, and only if its group has rows.
#include <algorithm>
#include <vector>

#include "backend/expert_operations.h"
#include "cpu/kernels.h"
#include "cpu/matmul.h"

namespace preftune::cpu {
namespace {

constexpr int64_t kExpandedValues = int64_t{1} << 22;

// out (+)= in op(W), where expand(tile, box) writes a box of W. Each tile gives some columns of `out` whole, so no sum
// is rounded on its way.
template <class Expand>
void multiply_in_tiles(Multiplier& multiplier, const Tensor& out, const Tensor& in, bool transpose, bool accumulate,
                       const Expand& expand) {
  const Range inner{0, in.cols};
  const int64_t width =
      round_up(ceil_div(kExpandedValues, std::max<int64_t>(in.cols, 1)), op::QuantisedMatrix::kColumnStep);
  for (int64_t first = 0; first < out.cols; first += width) {
    const Range cols{first, std::min(first + width, out.cols)};
    const Box box = transpose ? Box{cols, inner} : Box{inner, cols};
    const Tensor tile = multiplier.spare_factor(in.dtype, box.rows.size(), box.cols.size());
    if (!tile.empty()) expand(tile, box);
    multiplier.run(op::Matmul{out.slice_cols(cols), in, tile, false, transpose, accumulate});
  }
}

// visit(band, rows) for each band of a group's weight, with the weight's rows that it holds.
template <class Visit>
void for_each_band(const op::GroupedQuantisedMatmul& op, int64_t group, const Visit& visit) {
  const int64_t height = op.weights.band_rows;
  for (int64_t row = 0; row < op.weight_rows(); row += height)
    visit(op.weights.band((group * op.weight_rows() + row) / height), Range{row, row + height});
}

}  // namespace

void run(Multiplier& multiplier, const op::GroupedMatmul& op) {
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    if (rows.empty()) continue;
    const Tensor out = op.out.slice_rows(rows);
    const Tensor in = op.in.slice_rows(rows);
    const Tensor weight = op.weights[group];
    if (weight.dtype == in.dtype) {
      multiplier.run(op::Matmul{out, in, weight, false, op.transpose, op.accumulate});
      continue;
    }
    multiply_in_tiles(multiplier, out, in, op.transpose, op.accumulate, [&](const Tensor& tile, const Box& box) {
      run(multiplier.workers(), op::Copy{tile, view_of(weight, box)});
    });
  }
}

void run(Multiplier& multiplier, const op::GroupedQuantisedMatmul& op) {
  Workers& workers = multiplier.workers();
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    if (rows.empty()) continue;
    const Tensor out = op.out.slice_rows(rows);
    const Tensor in = op.in.slice_rows(rows);
    if (op.transpose && rows.size() <= op::QuantisedMatmul::kMostRows) {
      for_each_band(op, group, [&](const op::QuantisedMatrix& band, Range outputs) {
        run(workers, op::QuantisedMatmul{out.slice_cols(outputs), in, band});
      });
      continue;
    }
    multiply_in_tiles(multiplier, out, in, op.transpose, false, [&](const Tensor& tile, const Box& box) {
      for_each_band(op, group, [&](const op::QuantisedMatrix& band, Range held) {
        const Range part = intersect(held, box.rows);
        if (part.empty()) return;
        run(workers, op::Dequantize{tile.slice_rows(part.shifted(-box.rows.begin)),
                                    band.slice_rows(part.shifted(-held.begin)).slice_cols(box.cols)});
      });
    });
  }
}

void run(Multiplier& multiplier, const op::GroupedGradient& op) {
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    multiplier.run(op::Matmul{.out = op.gradients[group],
                              .a = op.out_gradient.slice_rows(rows),
                              .b = op.in.slice_rows(rows),
                              .transpose_a = true,
                              .accumulate = true});
  }
}

void run(Workers& workers, const op::GroupedDropout& op) {
  std::vector<int32_t> keys;
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    const Range rows = op.groups.rows_of(group);
    keys.clear();
    for (int64_t row = rows.begin; row < rows.end; ++row)
      keys.push_back(op.dropout.row_keys.row<int32_t>()[op.tokens.row<int32_t>()[row]]);
    op::Dropout part = op.dropout;
    part.out = part.out.slice_rows(rows);
    part.in = part.in.slice_rows(rows);
    part.row_keys = view_of(keys);
    part.seed = op.seeds.row<uint32_t>()[group];
    run(workers, part);
  }
}

}  // namespace preftune::cpu
