#include "cpu/kernels.h"
#include "cpu/row.h"

namespace preftune::cpu {

void run(Workers& workers, const op::Scale& op) {
  workers.for_blocks(Blocks::of_elements(op.out), [&](const Block& block) {
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      const float scale = op.row_scales.empty() ? op.scale : op.scale * op.row_scales.row<float>()[row];
      (op.accumulate ? add_row : scale_row)(row_of(op.out, row, block.cols), row_of(op.in, row, block.cols), scale);
    }
  });
}

}  // namespace preftune::cpu
