// The host can read where the groups lie, so each is an ordinary operation on its rows.
#include <vector>

#include "backend/expert_operations.h"
#include "cpu/kernels.h"
#include "cpu/matmul.h"

namespace preftune::cpu {

void run(Multiplier& multiplier, const op::GroupedMatmul& op) {
  for (size_t group = 0; group < op.weights.size(); ++group) {
    const Range rows = op.groups.rows_of(group);
    multiplier.run(op::Matmul{.out = op.out.slice_rows(rows),
                              .a = op.in.slice_rows(rows),
                              .b = op.weights[group],
                              .transpose_b = op.transpose,
                              .accumulate = op.accumulate});
  }
}

void run(Multiplier& multiplier, const op::GroupedGradient& op) {
  for (size_t group = 0; group < op.gradients.size(); ++group) {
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
  for (size_t group = 0; group < op.seeds.size(); ++group) {
    const Range rows = op.groups.rows_of(group);
    keys.clear();
    for (int64_t row = rows.begin; row < rows.end; ++row)
      keys.push_back(op.dropout.row_keys.row<int32_t>()[op.tokens.row<int32_t>()[row]]);
    op::Dropout part = op.dropout;
    part.out = part.out.slice_rows(rows);
    part.in = part.in.slice_rows(rows);
    part.row_keys = view_of(keys);
    part.seed = op.seeds[group];
    run(workers, part);
  }
}

}  // namespace preftune::cpu
