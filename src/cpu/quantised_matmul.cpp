// Each thread expands a few rows of the weight at a time, and multiplies them while they are in its cache.
#include <algorithm>

#include "base/error.h"
#include "cpu/dequantize.h"
#include "cpu/few_rows.h"
#include "cpu/kernels.h"

namespace preftune::cpu {

void run(Workers& workers, const op::QuantisedMatmul& op) {
  const int64_t inner = op.in.cols;
  if (op.out.empty() || inner == 0) return run(workers, op::Zero{op.out});
  require(op.in.rows == op.out.rows && op.in.rows <= op::QuantisedMatmul::kMostRows &&
              op.weight.codes.rows == op.out.cols && op.weight.codes.cols == code_columns(op.weight.format, inner),
          "the shapes of a quantized product fit");

  // Whole panels where they take little of the second-level cache.
  const int64_t at_once = inner <= 2048 ? kWeightPanel : 16;
  share_weights(workers, op.out, op.in, at_once * inner, [&](Range share, const float* packed, float* spare) {
    for (int64_t first = share.begin; first < share.end; first += at_once) {
      const Range rows{first, std::min(first + at_once, share.end)};
      const Tensor weights = Tensor::dense(spare + spare_room(op.in.rows, inner), op.in.dtype, rows.size(), inner);
      dequantize_rows(weights, op.weight, rows);
      multiply_packed(op.out.slice_cols(rows), packed, weights, false, spare);
    }
  });
}

}  // namespace preftune::cpu
