// The dot product of each pair of rows.
#include "cuda/kernels.h"
#include "cuda/matrix.cuh"
#include "cuda/teams.cuh"

namespace preftune::cuda {
namespace {

template <int N, class T>
__global__ void __launch_bounds__(kMaxRowThreads)
    row_dots_kernel(Matrix<float> out, Matrix<T> a, Matrix<T> b, int64_t rows, int64_t cols) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t end = row < rows ? cols : 0;
  float dot = 0;
  for (int64_t col = threadIdx.x * N; col < end; col += blockDim.x * N) {
    const Pack<N> left = load<N>(a.at(row, col));
    const Pack<N> right = load<N>(b.at(row, col));
#pragma unroll
    for (int i = 0; i < N; ++i) dot += left[i] * right[i];
  }
  dot = team_sum(dot);
  if (row < rows && threadIdx.x == 0) out.data[row] = dot;
}

}  // namespace

void run(const op::RowDots& op, const Context& context) {
  if (op.out.empty()) return;
  expect_shape(op.a, {op.b});
  const int64_t rows = op.out.cols;
  const int64_t cols = op.a.cols;
  with_type(op.a.dtype, [&]<class T>() {
    constexpr int kWidth = kVectorWidth<T>;
    const bool vectors = cols % kWidth == 0 && rows_aligned(kWidth, {op.a, op.b});
    const dim3 block = block_of_teams(ceil_div(cols, kWidth));
    launch(vectors ? row_dots_kernel<kWidth, T> : row_dots_kernel<1, T>, static_cast<unsigned>(ceil_div(rows, block.y)),
           block, 0, context.stream, op.out, op.a, op.b, rows, cols);
  });
}

}  // namespace preftune::cuda
