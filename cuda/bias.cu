// Adding a bias to each row, and its gradient: the sum of the rows.
#include "cuda/elementwise.cuh"
#include "cuda/groups.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct AddBiasBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<float> bias;
  Matrix<int32_t> bounds;
  int groups;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    int group = 0;
    if (bounds.data != nullptr) {
      if (row < bounds.data[0] || row >= bounds.data[groups]) return;
      group = find_group(groups, static_cast<int>(row), [&](int other) { return bounds.data[other]; });
    }
    Pack<N> values = load<N>(out.at(row, col));
    const Pack<N> offsets = load<N>(bias.at(group, col));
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

// out[chunk] (+)= the sum of that chunk of rows. With `bounds`, the chunks are the groups. The grid is [strips,
// chunks].
template <int N, class T>
__global__ void __launch_bounds__(kStripThreads* kRowThreads)
    sum_rows_kernel(Matrix<float> out, Matrix<T> in, Matrix<int32_t> bounds, int64_t rows, int64_t cols,
                    int64_t chunk_rows, bool accumulate) {
  constexpr int kStripCols = kStripThreads * N;
  const int64_t strip = int64_t{blockIdx.x} * kStripCols;
  const int64_t col = strip + threadIdx.x * N;
  const bool grouped = bounds.data != nullptr;
  const int64_t begin = grouped ? bounds.data[blockIdx.y] : blockIdx.y * chunk_rows;
  const int64_t end = grouped ? bounds.data[blockIdx.y + 1] : min(begin + chunk_rows, rows);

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
void sum_chunks(const op::SumRows& op, bool accumulate, cudaStream_t stream) {
  const Tensor& out = op.out;
  const Tensor& in = op.in;
  with_type(in.dtype, [&]<class T>() {
    constexpr int kWidth = kVectorWidth<T>;
    const bool vectors = in.cols % kWidth == 0 && rows_aligned(kWidth, {in});
    const int strip_cols = kStripThreads * (vectors ? kWidth : 1);
    const dim3 grid(static_cast<unsigned>(ceil_div(in.cols, strip_cols)), static_cast<unsigned>(out.rows));
    launch(vectors ? sum_rows_kernel<kWidth, T> : sum_rows_kernel<1, T>, grid, dim3(kStripThreads, kRowThreads),
           sizeof(float) * kRowThreads * strip_cols, stream, out, in, op.bounds, in.rows, in.cols,
           ceil_div(in.rows, out.rows), accumulate);
  });
}

}  // namespace

void run(const op::AddBias& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    launch_elementwise(AddBiasBody<T>{op.out, op.bias, op.bounds, static_cast<int>(op.bias.rows)}, {op.out}, {op.bias},
                       context.stream);
  });
}

void sum_few_rows(const op::SumRows& op, const Context& context) { sum_chunks(op, true, context.stream); }

void run(const op::SumRows& op, const Context& context) {
  if (op.in.empty() || op.out.empty()) return;
  const int64_t chunks = std::min({ceil_div(op.in.rows, kLeastChunkRows), kMostChunks, kScratchBytes / op.out.bytes()});
  if (chunks <= 1 || !op.bounds.empty()) {
    sum_few_rows(op, context);
    return;
  }
  const Tensor partial = Tensor::dense(context.scratch, DType::kFp32, chunks, op.in.cols);
  sum_chunks({partial, op.in}, false, context.stream);
  sum_few_rows({op.out, partial}, context);
}

}  // namespace preftune::cuda
