// A sum over rows that an operation gathers on its way, such as the gradient of a norm's weight.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/row.h"

namespace preftune::cpu {

// Runs body(rows, sums) over the rows of `in`, and adds each call's sums, which start at zero, to `total`. If `total`
// is empty, so are the sums.
template <class Body>
void add_column_sums(Workers& workers, const Tensor& total, const Tensor& in, const Body& body) {
  const int64_t n = total.size();
  const Blocks blocks = Blocks::of_rows(in, n > 0 ? 32 : 1);
  const Tensor partial =
      Tensor::dense(workers.scratch.take<float>(blocks.count() * n), DType::kFp32, blocks.count(), n);
  workers.for_blocks(blocks, [&](const Block& block) {
    std::fill_n(partial.row<float>(block.index), n, 0.0F);
    body(block.rows, row_of(partial, block.index));
  });
  if (n > 0) run(workers, op::SumRows{total, partial});
}

}  // namespace preftune::cpu
