#include <array>

#include "cpu/kernels.h"
#include "cpu/row.h"

namespace preftune::cpu {
namespace {

Range rows_of_group(const Tensor& bounds, int64_t group) {
  return {bounds.row<int32_t>()[group], bounds.row<int32_t>()[group + 1]};
}

}  // namespace

void run(Workers& workers, const op::AddBias& op) {
  if (!op.bounds.empty()) {
    for (int64_t group = 0; group < op.bias.rows; ++group) {
      run(workers,
          op::AddBias{op.out.slice_rows(rows_of_group(op.bounds, group)), op.bias.slice_rows({group, group + 1})});
    }
    return;
  }
  workers.for_blocks(Blocks::of_rows(op.out), [&](const Block& block) {
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) add_row(row_of(op.out, row), row_of(op.bias, 0));
  });
}

void run(Workers& workers, const op::SumRows& op) {
  if (!op.bounds.empty()) {
    for (int64_t group = 0; group < op.out.rows; ++group) {
      run(workers,
          op::SumRows{op.out.slice_rows({group, group + 1}), op.in.slice_rows(rows_of_group(op.bounds, group))});
    }
    return;
  }
  constexpr int64_t kWidth = 256;
  workers.for_blocks(Blocks::of_columns(op.in, kWidth), [&](const Block& block) {
    std::array<float, kWidth> values{};
    const Row sums = row_of(values.data(), block.cols.size());
    for (int64_t row = 0; row < op.in.rows; ++row) add_row(sums, row_of(op.in, row, block.cols));
    add_row(row_of(op.out, 0, block.cols), sums);
  });
}

}  // namespace preftune::cpu
