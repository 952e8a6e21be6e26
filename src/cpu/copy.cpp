#include <cstring>

#include "base/error.h"
#include "cpu/kernels.h"
#include "cpu/row.h"

namespace preftune::cpu {

void run(Workers& workers, const op::Zero& op) {
  if (op.to.empty()) return;
  workers.for_blocks(Blocks::of_elements(op.to), [&](const Block& block) {
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      std::memset(op.to.address(row, block.cols.begin), 0, block.cols.size() * size_of(op.to.dtype));
    }
  });
}

void run(Workers& workers, const op::Copy& op) {
  require(op.to.rows == op.from.rows && op.to.cols == op.from.cols, "both sides of a copy have one shape");
  if (op.to.empty()) return;
  require((op.to.dtype == DType::kInt32) == (op.from.dtype == DType::kInt32), "integers are not converted");
  workers.for_blocks(Blocks::of_elements(op.to), [&](const Block& block) {
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      const Row to = row_of(op.to, row, block.cols);
      const Row from = row_of(op.from, row, block.cols);
      if (to.dtype == from.dtype) {
        std::memmove(to.data, from.data, to.size * size_of(to.dtype));
      } else {
        scale_row(to, from);
      }
    }
  });
}

}  // namespace preftune::cpu
