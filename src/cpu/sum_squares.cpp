#include <algorithm>
#include <numeric>

#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sum_squares.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

// Short sums in fp32 are joined in double precision.
double sum_squares(const Tensor& in, const Block& block) {
  constexpr int64_t kPiece = 64 * kLanes;
  double total = 0;
  for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
    for (int64_t begin = block.cols.begin; begin < block.cols.end; begin += kPiece) {
      const Row piece = row_of(in.row<float>(row) + begin, std::min(kPiece, block.cols.end - begin));
      Vector sums = splat(0);
      for (int64_t i = 0; i < piece.size; i += kLanes) {
        const Vector x = load(piece, i);
        sums = hn::MulAdd(x, x, sums);
      }
      total += sum_of(sums);
    }
  }
  return total;
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(sum_squares);

void run(Workers& workers, const op::SumSquares& op) {
  const Blocks blocks = Blocks::of_elements(op.in);
  auto* const sums = workers.scratch.take<double>(blocks.count());
  workers.for_blocks(blocks,
                     [&](const Block& block) { sums[block.index] = HWY_DYNAMIC_DISPATCH(sum_squares)(op.in, block); });
  *op.out.row<float>() = static_cast<float>(std::accumulate(sums, sums + blocks.count(), 0.0));
}

}  // namespace preftune::cpu
#endif
