// A product with quantised weights, which are expanded in registers. A block takes one or two slabs of 16 rows of the
// weight and up to eight tiles of 8 rows of `in`, and its warps take turns along them. A slab is the left factor of
// mma() and a tile its right: lane 4g + q expands a run of the slab's rows g and g + 8, and loads the same run of the
// tile's row g. A sum does not care that the run's columns are not those that the instruction has in mind.
#include <algorithm>
#include <type_traits>

#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/quantised.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {
namespace {

constexpr int kWeightRows = 16;
constexpr int kInputRows = 8;
constexpr int kWarpStep = kQuad * kRun;
constexpr int kMostWarps = 8;

struct Extents {
  int m;
  int64_t n;
  int64_t k;
};

// Every block reads all its rows of `in`. With many of those, a second slab halves that traffic.
template <int kTiles>
constexpr int kSlabsWith = kTiles > 1 ? 2 : 1;

// A lane's share of the block's sums, as mma() lays them out.
template <class T, int kTiles>
struct Sums {
  static constexpr int kSlabs = kSlabsWith<kTiles>;

  template <bool kRegular>
  __device__ void add(const Pack<kChunk> (&weights)[kSlabs][2], Matrix<T> in, int rows, int64_t col, int count) {
    uint32_t left[kSlabs][kChunk / 4][4];
#pragma unroll
    for (int i = 0; i < kSlabs * kChunk; ++i) {
      const int slab = i / kChunk;
      const int word = i % kChunk / 2;
      left[slab][word / 2][word % 2 * 2 + i % 2] = rounded_word<T>(weights[slab][i % 2], word);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      // Also keeps the compiler from starting all loads at once, for which eight tiles leave no registers.
      if (tile == 4 && rows <= 4 * kInputRows) break;
      const int row = tile * kInputRows + threadIdx.x % kLanes / kQuad;
      const auto x = load_first<kChunk>(in.at(row, col), row < rows ? count : 0, kRegular);
      const auto pairs = reinterpreted<Vector<uint32_t, kChunk / 2>>(x);
#pragma unroll
      for (int i = 0; i < kSlabs * kChunk / 4; ++i) {
        const int slab = i % kSlabs;
        const int step = i / kSlabs;
        mma<T>(values[slab][tile], left[slab][step], pairs.elements[2 * step], pairs.elements[2 * step + 1]);
      }
    }
  }
  __device__ void finish() {}

  float values[kSlabs][kTiles][4] = {};
};

// Tensor cores would round fp32, so each lane multiplies its weights by every row.
template <>
struct Sums<float, 1> {
  template <bool kRegular>
  __device__ void add(const Pack<kChunk> (&weights)[1][2], Matrix<float> in, int rows, int64_t col, int count) {
#pragma unroll
    for (int row = 0; row < kInputRows; ++row) {
      if (row >= rows) break;
      const auto x = load_first<kChunk>(in.at(row, col), count, kRegular);
#pragma unroll
      for (int i = 0; i < 2 * kChunk; ++i) own[i % 2][row] += weights[0][i % 2][i / 2] * x.elements[i / 2];
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int i = 0; i < 2 * kInputRows; ++i) {
      const unsigned row = i % kInputRows;
      const float sum = quad_sum(own[i / kInputRows][row]);
      if (row / 2 == threadIdx.x % kQuad) values[0][0][i / kInputRows * 2 + row % 2] = sum;
    }
  }

  float own[2][kInputRows] = {};
  float values[1][1][4] = {};
};

// With kRegular, each run of the weight is whole or empty, is aligned to 16 bytes, and lies in one block.
template <class T, int kBits, bool kRegular, int kTiles>
__global__ void __launch_bounds__(kMostWarps* kLanes, kTiles > 1 ? 1 : 2)
    quantised_matmul(Matrix<T> out, Matrix<T> in, QuantisedView weight, Extents extents) {
  constexpr int kSlabs = kSlabsWith<kTiles>;
  constexpr int kCols = kSlabs * kWeightRows;
  __shared__ float of_warp[kMostWarps][kInputRows][kCols];
  const float* table = kBits == 4 ? weight.shared_code_table() : nullptr;

  const int warp = threadIdx.x / kLanes;
  const int warps = blockDim.x / kLanes;
  const int quad = threadIdx.x % kLanes / kQuad;
  const int part = threadIdx.x % kQuad;
  const int64_t first_weight = int64_t{blockIdx.x} * kCols;
  const int first_input = static_cast<int>(blockIdx.y) * kTiles * kInputRows;
  const int rows = extents.m - first_input;
  in.data = in.at(first_input, 0);
  Sums<T, kTiles> sums;
  for (int64_t step = warp * kWarpStep; step < extents.k; step += warps * kWarpStep) {
    const int64_t col = step + part * kRun;
    const auto count = static_cast<int>(min(extents.k - col, int64_t{kRun}));
    WeightRun<kBits, kRegular> runs[2 * kSlabs];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i)
      runs[i].load(weight, min(first_weight + quad + i * kWeightRows / 2, extents.n - 1), col, count, kRegular);
#pragma unroll
    for (int chunk = 0; chunk < kRun / kChunk; ++chunk) {
      Pack<kChunk> weights[kSlabs][2];
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) weights[i / 2][i % 2] = runs[i].expand(chunk, table);
      sums.template add<kRegular>(weights, in, rows, col + chunk * kChunk, count - chunk * kChunk);
    }
  }
  sums.finish();

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i)
      of_warp[warp][2 * part + i % 2][quad + i / 2 * kWeightRows / 2] = sums.values[i / 4][tile][i % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < min(rows - tile * kInputRows, kInputRows) * kCols; i += blockDim.x) {
      const int row = i / kCols;
      const int col = i % kCols;
      float sum = 0;
      for (int other = 0; other < warps; ++other) sum += of_warp[other][row][col];
      if (first_weight + col < extents.n)
        *out.at(first_input + tile * kInputRows + row, first_weight + col) = static_cast<T>(sum);
    }
  }
}

template <class T, int kBits, bool kRegular, int kTiles>
void launch_tiles(const op::QuantisedMatmul& op, const Extents& extents, cudaStream_t stream) {
  const dim3 blocks(ceil_div(extents.n, kSlabsWith<kTiles> * kWeightRows), ceil_div(extents.m, kTiles * kInputRows));
  const auto warps = static_cast<unsigned>(std::clamp<int64_t>(ceil_div(extents.k, kWarpStep), 1, kMostWarps));
  launch(quantised_matmul<T, kBits, kRegular, kTiles>, blocks, warps * kLanes, 0, stream, op.out, op.in,
         QuantisedView(op.weight), extents);
}

// Up to 64 rows in 16 bits read each code once. Odd shapes, which no large model has, take 32 at a time, and fp32 8.
template <class T, int kBits, bool kRegular>
void launch_for_rows(const op::QuantisedMatmul& op, const Extents& extents, cudaStream_t stream) {
  if constexpr (!std::is_same_v<T, float>) {
    if constexpr (kRegular) {
      if (extents.m > 4 * kInputRows) return launch_tiles<T, kBits, kRegular, 8>(op, extents, stream);
    }
    if (extents.m > kInputRows) return launch_tiles<T, kBits, kRegular, 4>(op, extents, stream);
  }
  launch_tiles<T, kBits, kRegular, 1>(op, extents, stream);
}

}  // namespace

void run(const op::QuantisedMatmul& op, const Context& context) {
  if (op.out.empty()) return;
  const Extents extents{static_cast<int>(op.out.rows), op.out.cols, op.in.cols};
  const op::QuantisedMatrix& weight = op.weight;
  expect_shape(Tensor::dense(nullptr, op.in.dtype, std::min(op.out.rows, op::QuantisedMatmul::kMostRows), extents.k),
               {op.in});
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.in.rows, extents.n), {op.out});
  expect_shape(Tensor::dense(nullptr, DType::kInt32, extents.n, code_columns(weight.format, extents.k)),
               {weight.codes});
  const bool regular = (extents.k | weight.first_index | weight.global_cols) % kRun == 0 &&
                       rows_aligned(kVectorWidth<int32_t>, {weight.codes}) && rows_aligned(kChunk, {op.in});
  with_type(op.out.dtype, [&]<class T>() {
    with_code_bits(weight.format, [&]<int kBits>() {
      (regular ? launch_for_rows<T, kBits, true> : launch_for_rows<T, kBits, false>)(op, extents, context.stream);
    });
  });
}

}  // namespace preftune::cuda
