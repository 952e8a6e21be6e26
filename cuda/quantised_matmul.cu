// A product with NF4 weights, which are expanded in registers. A block takes 16 rows of the weight, and its warps take
// turns along them. Those rows are the left factor of mma() and the rows of `in` its right: lane 4g + q expands a run
// of weight rows g and g + 8, and loads the same run of row g of `in`. A sum does not care that the run's columns are
// not those that the instruction has in mind.
#include <algorithm>

#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/nf4.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWeightRows = 16;
constexpr int kInputRows = op::QuantisedMatmul::kMostRows;
constexpr int kRunWords = 4;
constexpr int kRun = kRunWords * kCodesInWord;
constexpr int kWarpStep = kQuad * kRun;
constexpr int kMostWarps = 8;

using Words = Vector<uint32_t, kRunWords>;

struct Extents {
  int m;
  int64_t n;
  int64_t k;
};

// With kRegular, a run is whole or empty, is aligned to 16 bytes, and lies in one block of the weight.
template <bool kRegular>
struct WeightRun {
  __device__ WeightRun(const Nf4Matrix& weight, int64_t row, int64_t col, int count) : count(count) {
    if (count <= 0) return;
    const auto* first = reinterpret_cast<const uint32_t*>(weight.codes.at(row, col / kCodesInWord));
    if constexpr (kRegular) {
      words = *reinterpret_cast<const Words*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < kRunWords; ++i) words.elements[i] = i * kCodesInWord < count ? first[i] : 0;
    }
    scales = weight.scales(row, col, kRegular ? 1 : count);
  }

  __device__ Pack<kCodesInWord> expand(int word, const float* table) const {
    Pack<kCodesInWord> values;
#pragma unroll
    for (int i = 0; i < kCodesInWord; ++i) {
      const int place = word * kCodesInWord + i;
      const float code = table[code_in(words.elements[word], i)];
      values[i] = kRegular ? code * scales.first : place < count ? code * scales[place] : 0;
    }
    return values;
  }

  int count;
  Words words{};
  RunScales scales{};
};

// A lane's share of the block's sums, as mma() lays them out.
template <class T>
struct Sums {
  template <bool kRegular>
  __device__ void add(const Pack<kCodesInWord> (&weights)[2], Matrix<T> in, int rows, int64_t col, int count) {
    const int row = threadIdx.x % kLanes / kQuad;
    const auto x = load_first<kCodesInWord>(in.at(row, col), row < rows ? count : 0, kRegular);
    const auto pairs = reinterpreted<Words>(x);
#pragma unroll
    for (int i = 0; i < kCodesInWord / 2; i += 2) {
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
  __device__ void add(const Pack<kCodesInWord> (&weights)[2], Matrix<float> in, int rows, int64_t col, int count) {
#pragma unroll
    for (int row = 0; row < kInputRows; ++row) {
      if (row >= rows) break;
      const auto x = load_first<kCodesInWord>(in.at(row, col), count, kRegular);
#pragma unroll
      for (int i = 0; i < 2 * kCodesInWord; ++i) own[i % 2][row] += weights[i % 2][i / 2] * x.elements[i / 2];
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

template <class T, bool kRegular>
__global__ void __launch_bounds__(kMostWarps* kLanes, 2)
    quantised_matmul(Matrix<T> out, Matrix<T> in, Nf4Matrix weight, Matrix<int32_t> rows, Extents extents) {
  if (rows.data != nullptr) {
    const int first = rows.data[0] + static_cast<int>(blockIdx.y) * kInputRows;
    extents.m = min(rows.data[1] - first, kInputRows);
    if (extents.m <= 0) return;
    out.data = out.at(first);
    in.data = in.at(first);
  }
  __shared__ float table[kNf4Codes.size()];
  __shared__ float of_warp[kMostWarps][kInputRows][kWeightRows];
  if (threadIdx.x < kCodeTable.size()) table[threadIdx.x] = kCodeTable[threadIdx.x];
  __syncthreads();

  const int warp = threadIdx.x / kLanes;
  const int warps = blockDim.x / kLanes;
  const int quad = threadIdx.x % kLanes / kQuad;
  const int part = threadIdx.x % kQuad;
  const int64_t first_row = int64_t{blockIdx.x} * kWeightRows;
  Sums<T> sums;
  for (int64_t step = warp * kWarpStep; step < extents.k; step += warps * kWarpStep) {
    const int64_t col = step + part * kRun;
    const auto count = static_cast<int>(min(extents.k - col, int64_t{kRun}));
    const WeightRun<kRegular> upper(weight, min(first_row + quad, extents.n - 1), col, count);
    const WeightRun<kRegular> lower(weight, min(first_row + quad + kWeightRows / 2, extents.n - 1), col, count);
#pragma unroll
    for (int word = 0; word < kRunWords; ++word) {
      const Pack<kCodesInWord> weights[] = {upper.expand(word, table), lower.expand(word, table)};
      sums.template add<kRegular>(weights, in, extents.m, col + word * kCodesInWord, count - word * kCodesInWord);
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
  const op::Dequantize& weight = op.weight;
  expect_shape(
      Tensor::dense(nullptr, op.in.dtype, op.rows.empty() ? std::min(extents.m, kInputRows) : extents.m, extents.k),
      {op.in});
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.in.rows, extents.n), {op.out});
  expect_shape(Tensor::dense(nullptr, DType::kInt32, extents.n, ceil_div(extents.k, kCodesInWord)), {weight.codes});
  const bool regular = (extents.k | weight.first_index | weight.global_cols) % kRun == 0 &&
                       rows_aligned(kRunWords, {weight.codes}) && rows_aligned(kCodesInWord, {op.in});
  const dim3 blocks(ceil_div(extents.n, kWeightRows), ceil_div(extents.m, kInputRows));
  const auto warps = static_cast<unsigned>(std::clamp<int64_t>(ceil_div(extents.k, kWarpStep), 1, kMostWarps));
  with_type(op.out.dtype, [&]<class T>() {
    launch(regular ? quantised_matmul<T, true> : quantised_matmul<T, false>, blocks, warps * kLanes, 0, context.stream,
           op.out, op.in, Nf4Matrix(weight), op.rows, extents);
  });
}

}  // namespace preftune::cuda
