// The sum of squares, in two stages. Only a few squares at a time are added in fp32; the long sums are in fp64, which
// even a GPU with slow fp64 does faster than memory delivers.
#include "cuda/kernels.h"
#include "cuda/read_floats.cuh"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 2048;
constexpr int64_t kLeastBlockElements = int64_t{4} * kThreads * kFloatsInBatch;
// One block takes up to this many, such as an adapter's matrix or a norm's weight, which then need no second launch.
constexpr int64_t kMostLoneElements = 4 * kLeastBlockElements;

struct Squares {
  double sum = 0;

  template <int N>
  __device__ void add(const Pack<N>& values) {
    float few = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) few += values[i] * values[i];
    sum += few;
  }
};

// The grid's x shares the columns, and its y the rows.
__global__ void __launch_bounds__(kThreads)
    block_squares_kernel(Matrix<float> out, double* block_sums, Matrix<float> in, int64_t rows, int64_t cols) {
  Squares squares;
  for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
    read_floats(in.at(row), cols, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads, squares);
  }
  const double sum = block_sum(squares.sum);
  if (threadIdx.x != 0) return;
  block_sums[blockIdx.y * gridDim.x + blockIdx.x] = sum;
  if (gridDim.x * gridDim.y == 1) *out.data = static_cast<float>(sum);
}

__global__ void __launch_bounds__(kThreads) total_kernel(Matrix<float> out, const double* block_sums, unsigned blocks) {
  double sum = 0;
  for (unsigned block = threadIdx.x; block < blocks; block += kThreads) sum += block_sums[block];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *out.data = static_cast<float>(sum);
}

}  // namespace

void run(const op::SumSquares& op, const Context& context) {
  if (op.in.empty()) {
    run(op::Zero{op.out}, context);
    return;
  }
  const Tensor in = op.in.contiguous() ? op.in.flat() : op.in;
  const int64_t blocks =
      in.size() <= kMostLoneElements ? 1 : std::min(ceil_div(in.size(), kLeastBlockElements), kMostBlocks);
  const int64_t across = std::min(ceil_div(in.cols, kLeastBlockElements), blocks);
  const dim3 grid(static_cast<unsigned>(across), static_cast<unsigned>(std::min(in.rows, blocks / across)));
  auto* block_sums = static_cast<double*>(context.scratch);
  launch(block_squares_kernel, grid, kThreads, 0, context.stream, op.out, block_sums, in, in.rows, in.cols);
  if (grid.x * grid.y > 1) launch(total_kernel, 1, kThreads, 0, context.stream, op.out, block_sums, grid.x * grid.y);
}

}  // namespace preftune::cuda
