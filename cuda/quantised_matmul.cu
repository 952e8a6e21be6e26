// A product with quantised weights, which are expanded in registers. A block takes 16 rows of the weight, and its warps
// take turns along them. Those rows are the left factor of mma() and the rows of `in` its right: lane 4g + q expands a
// run of weight rows g and g + 8, and loads the same run of row g of `in`. A sum does not care that the run's columns
// are not those that the instruction has in mind.
#include <algorithm>

#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/quantised.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWeightRows = 16;
constexpr int kInputRows = op::QuantisedMatmul::kMostRows;
constexpr int kWarpStep = kQuad * kRun;
constexpr int kMostWarps = 8;

struct Extents {
  int m;
  int64_t n;
  int64_t k;
};

// A lane's share of the block's sums, as mma() lays them out.
template <class T>
struct Sums {
  template <bool kRegular>
  __device__ void add(const Pack<kChunk> (&weights)[2], Matrix<T> in, int rows, int64_t col, int count) {
    const int row = threadIdx.x % kLanes / kQuad;
    const auto x = load_first<kChunk>(in.at(row, col), row < rows ? count : 0, kRegular);
    const auto pairs = reinterpreted<Vector<uint32_t, kChunk / 2>>(x);
#pragma unroll
    for (int i = 0; i < kChunk / 2; i += 2) {
      const uint32_t left[] = {rounded_word<T>(weights[0], i), rounded_word<T>(weights[1], i),
                               rounded_word<T>(weights[0], i + 1), rounded_word<T>(weights[1], i + 1)};
      mma<T>(values, left, pairs.elements[i], pairs.elements[i + 1]);
    }
  }
  __device__ void finish() {}

  float values[4] = {};
};

// Tensor cores would round fp32, so each lane multiplies its weights by every row.
template <>
struct Sums<float> {
  template <bool kRegular>
  __device__ void add(const Pack<kChunk> (&weights)[2], Matrix<float> in, int rows, int64_t col, int count) {
#pragma unroll
    for (int row = 0; row < kInputRows; ++row) {
      if (row >= rows) break;
      const auto x = load_first<kChunk>(in.at(row, col), count, kRegular);
#pragma unroll
      for (int i = 0; i < 2 * kChunk; ++i) own[i % 2][row] += weights[i % 2][i / 2] * x.elements[i / 2];
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int i = 0; i < 2 * kInputRows; ++i) {
      const unsigned row = i % kInputRows;
      const float sum = quad_sum(own[i / kInputRows][row]);
      if (row / 2 == threadIdx.x % kQuad) values[i / kInputRows * 2 + row % 2] = sum;
    }
  }

  float own[2][kInputRows] = {};
  float values[4] = {};
};

// With kRegular, each run of the weight is whole or empty, is aligned to 16 bytes, and lies in one block.
template <class T, int kBits, bool kRegular>
__global__ void __launch_bounds__(kMostWarps* kLanes, 2)
    quantised_matmul(Matrix<T> out, Matrix<T> in, QuantisedView weight, Extents extents) {
  __shared__ float of_warp[kMostWarps][kInputRows][kWeightRows];
  const float* table = kBits == 4 ? weight.shared_code_table() : nullptr;

  const int warp = threadIdx.x / kLanes;
  const int warps = blockDim.x / kLanes;
  const int quad = threadIdx.x % kLanes / kQuad;
  const int part = threadIdx.x % kQuad;
  const int64_t first_row = int64_t{blockIdx.x} * kWeightRows;
  Sums<T> sums;
  for (int64_t step = warp * kWarpStep; step < extents.k; step += warps * kWarpStep) {
    const int64_t col = step + part * kRun;
    const auto count = static_cast<int>(min(extents.k - col, int64_t{kRun}));
    WeightRun<kBits, kRegular> upper;
    WeightRun<kBits, kRegular> lower;
    upper.load(weight, min(first_row + quad, extents.n - 1), col, count, kRegular);
    lower.load(weight, min(first_row + quad + kWeightRows / 2, extents.n - 1), col, count, kRegular);
#pragma unroll
    for (int chunk = 0; chunk < kRun / kChunk; ++chunk) {
      const Pack<kChunk> weights[] = {upper.expand(chunk, table), lower.expand(chunk, table)};
      sums.template add<kRegular>(weights, in, extents.m, col + chunk * kChunk, count - chunk * kChunk);
    }
  }
  sums.finish();

#pragma unroll
  for (int i = 0; i < 4; ++i) of_warp[warp][2 * part + i % 2][quad + i / 2 * kWeightRows / 2] = sums.values[i];
  __syncthreads();
  for (int i = threadIdx.x; i < extents.m * kWeightRows; i += blockDim.x) {
    const int row = i / kWeightRows;
    const int col = i % kWeightRows;
    float sum = 0;
    for (int other = 0; other < warps; ++other) sum += of_warp[other][row][col];
    if (first_row + col < extents.n) *out.at(row, first_row + col) = static_cast<T>(sum);
  }
}

}  // namespace

void run(const op::QuantisedMatmul& op, const Context& context) {
  if (op.out.empty()) return;
  const Extents extents{static_cast<int>(op.out.rows), op.out.cols, op.in.cols};
  const op::QuantisedMatrix& weight = op.weight;
  expect_shape(Tensor::dense(nullptr, op.in.dtype, std::min(extents.m, kInputRows), extents.k), {op.in});
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.in.rows, extents.n), {op.out});
  expect_shape(Tensor::dense(nullptr, DType::kInt32, extents.n, code_columns(weight.format, extents.k)),
               {weight.codes});
  const bool regular = (extents.k | weight.first_index | weight.global_cols) % kRun == 0 &&
                       rows_aligned(kVectorWidth<int32_t>, {weight.codes}) && rows_aligned(kChunk, {op.in});
  const auto blocks = static_cast<unsigned>(ceil_div(extents.n, kWeightRows));
  const auto warps = static_cast<unsigned>(std::clamp<int64_t>(ceil_div(extents.k, kWarpStep), 1, kMostWarps));
  with_type(op.out.dtype, [&]<class T>() {
    with_code_bits(weight.format, [&]<int kBits>() {
      launch(regular ? quantised_matmul<T, kBits, true> : quantised_matmul<T, kBits, false>, blocks, warps * kLanes, 0,
             context.stream, op.out, op.in, QuantisedView(weight), extents);
    });
  });
}

}  // namespace preftune::cuda
