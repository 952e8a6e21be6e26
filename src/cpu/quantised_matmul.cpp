// Each thread expands a few rows of the weight at a time, and multiplies them while they are in its cache.
#include <algorithm>

#include "base/error.h"
#include "cpu/dequantize.h"
#include "cpu/few_rows.h"
#include "cpu/kernels.h"

namespace preftune::cpu {

void run(Workers& workers, const op::QuantisedMatmul& op) {
  constexpr int64_t kRowsAtOnce = 16;
  const int64_t inner = op.in.cols;
  if (op.out.empty() || inner == 0) return run(workers, op::Zero{op.out});
  require(op.in.rows == op.out.rows && op.in.rows <= op::QuantisedMatmul::kMostRows &&
              op.weight.codes.rows == op.out.cols && op.weight.codes.cols == code_columns(op.weight.format, inner),
          "the shapes of a quantised product fit");

  const int64_t packed = packed_room(op.in.rows, inner);
  const int64_t spare = spare_room(op.in.rows, inner);
  const int64_t room = spare + kRowsAtOnce * inner;
  auto* const memory = workers.scratch.take<float>(packed + workers.threads * room);
  pack_few_rows(memory, op.in);
  share_weights(workers, op.out, inner, [&](Range share, int thread) {
    float* const mine = memory + packed + thread * room;
    for (int64_t first = share.begin; first < share.end; first += kRowsAtOnce) {
      const Range rows{first, std::min(first + kRowsAtOnce, share.end)};
      const Tensor weights = Tensor::dense(mine + spare, op.in.dtype, rows.size(), inner);
      dequantize_rows(weights, op.weight, rows);
      multiply_packed(op.out.slice_cols(rows), memory, weights, false, mine);
    }
  });
}

}  // namespace preftune::cpu
