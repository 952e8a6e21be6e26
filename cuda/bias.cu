// Adding a bias to each row, and its gradient: the sum of the rows.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct AddBiasBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<float> bias;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> values = load<N>(out.at(row, col));
    const Pack<N> offsets = load<N>(bias.at(0, col));
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += offsets[i];
    store(out.at(row, col), values);
  }
};

// A block sums a strip that is one cache line wide, so that a narrow matrix still makes many blocks.
constexpr int kStripThreads = 8;
constexpr int kRowThreads = 32;
constexpr int64_t kLeastChunkRows = 256;
constexpr int64_t kMostChunks = 256;

// out[chunk] (+)= the sum of that chunk of rows. The grid is [strips, chunks].
template <int N, class T>
__global__ void __launch_bounds__(kStripThreads* kRowThreads)
    sum_rows_kernel(Matrix<float> out, Matrix<T> in, int64_t rows, int64_t cols, int64_t chunk_rows, bool accumulate) {
  constexpr int kStripCols = kStripThreads * N;
  const int64_t strip = int64_t{blockIdx.x} * kStripCols;
  const int64_t col = strip + threadIdx.x * N;
  const int64_t begin = blockIdx.y * chunk_rows;
  const int64_t end = begin + chunk_rows < rows ? begin + chunk_rows : rows;

  Pack<N> sums{};
  if (col < cols) {
#pragma unroll 4
    for (int64_t row = begin + threadIdx.y; row < end; row += kRowThreads) {
      const Pack<N> values = load<N>(in.at(row, col));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += values[i];
    }
  }
  float* tile = dyn_smem<float>();  // [kRowThreads, kStripCols]
  store_anywhere(tile + threadIdx.y * kStripCols + threadIdx.x * N, sums);
  __syncthreads();

  const unsigned mine = threadIdx.y * kStripThreads + threadIdx.x;
  if (mine >= kStripCols || strip + mine >= cols) return;
  float total = 0;
  for (int i = 0; i < kRowThreads; ++i) total += tile[i * kStripCols + mine];
  float* result = out.at(blockIdx.y, strip + mine);
  *result = accumulate ? *result + total : total;
}

// One chunk of `in` for each row of `out`.
void sum_chunks(const Tensor& out, const Tensor& in, bool accumulate, cudaStream_t stream) {
  with_type(in.dtype, [&]<class T>() {
    constexpr int kWidth = kVectorWidth<T>;
    const bool vectors = in.cols % kWidth == 0 && rows_aligned(kWidth, {in});
    const int strip_cols = kStripThreads * (vectors ? kWidth : 1);
    const dim3 grid(static_cast<unsigned>(ceil_div(in.cols, strip_cols)), static_cast<unsigned>(out.rows));
    launch(vectors ? sum_rows_kernel<kWidth, T> : sum_rows_kernel<1, T>, grid, dim3(kStripThreads, kRowThreads),
           sizeof(float) * kRowThreads * strip_cols, stream, out, in, in.rows, in.cols, ceil_div(in.rows, out.rows),
           accumulate);
  });
}

}  // namespace

void run(const op::AddBias& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    launch_elementwise(AddBiasBody<T>{op.out, op.bias}, {op.out}, {op.bias}, context.stream);
  });
}

void sum_few_rows(const op::SumRows& op, const Context& context) { sum_chunks(op.out, op.in, true, context.stream); }

void run(const op::SumRows& op, const Context& context) {
  if (op.in.empty()) return;
  const int64_t chunks = std::min({ceil_div(op.in.rows, kLeastChunkRows), kMostChunks, kScratchBytes / op.out.bytes()});
  if (chunks <= 1) {
    sum_few_rows(op, context);
    return;
  }
  const Tensor partial = Tensor::dense(context.scratch, DType::kFp32, chunks, op.in.cols);
  sum_chunks(partial, op.in, false, context.stream);
  sum_few_rows({op.out, partial}, context);
}

}  // namespace preftune::cuda
