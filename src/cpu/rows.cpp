#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/row.h"

namespace preftune::cpu {

void run(Workers& workers, const op::GatherRows& op) {
  if (op.out.empty()) return;
  workers.for_blocks(Blocks::of_rows(op.out), [&](const Block& block) {
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      const int32_t source = op.index.row<int32_t>()[row];
      if (source < 0) {
        std::memset(op.out.address(row), 0, op.out.cols * size_of(op.out.dtype));
      } else {
        scale_row(row_of(op.out, row), row_of(op.in, source), op.scale);
      }
    }
  });
}

void run(Workers& workers, const op::ScatterAddRows& op) {
  if (op.targets.empty() || op.out.empty()) return;
  const int64_t width = round_up(op.out.cols, 16);
  auto* const memory = workers.scratch.take<float>(workers.threads * width);
  const auto* offsets = op.offsets.row<const int32_t>();
  workers.for_tasks(op.targets.cols, [&](int64_t group, int thread) {
    std::fill_n(memory + thread * width, width, 0.0F);
    const Row sums = row_of(memory + thread * width, op.out.cols);
    for (int32_t i = offsets[group]; i < offsets[group + 1]; ++i)
      add_row(sums, row_of(op.in, op.sources.row<int32_t>()[i]));
    const int32_t target = op.targets.row<int32_t>()[group];
    if (!op.accumulate) std::memset(op.out.address(target, 0), 0, op.out.cols * size_of(op.out.dtype));
    add_row(row_of(op.out, target), sums, op.scale);
  });
}

}  // namespace preftune::cpu
