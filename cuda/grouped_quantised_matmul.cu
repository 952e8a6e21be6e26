// The products of any number of experts in one launch, straight from their codes. A block expands the weights that it
// needs into shared memory, so no expert is ever whole in the compute type, and an idle expert is not read.
#include <type_traits>

#include "cuda/groups.cuh"
#include "cuda/kernels.h"
#include "cuda/product_mma.cuh"
#include "cuda/product_plain.cuh"
#include "cuda/quantised.cuh"

namespace preftune::cuda {
namespace {

struct StackedWeights {
  QuantisedView all;
  int rows;  // Of one expert.
  int cols;
  bool aligned;  // Every run is whole, and starts at a multiple of 16 bytes.
};

template <class T, int kBits>
__global__ void __launch_bounds__(PlainTiles::kThreads, 2)
    grouped_quantised_plain_kernel(ProductTile<T, T> tile, GroupedRows<PlainTiles> rows, StackedWeights weights) {
  const int group = rows.locate(tile);
  if (group < 0) return;
  PlainTiles::multiply(tile, [&](int row, int col, int count) {
    auto values = weights.all.values<kBits, PlainTiles::kEach>(group * weights.rows + row, col, count);
#pragma unroll
    for (int i = 0; i < PlainTiles::kEach; ++i) values[i] = static_cast<float>(static_cast<T>(values[i]));
    return values;
  });
}

// A thread holds its runs of the next stage in registers, so that they arrive while this stage is multiplied.
template <class T, int kBits, bool kThin, bool kTranspose>
__global__ void __launch_bounds__(4 * kLanes, 2)
    grouped_quantised_kernel(ProductTile<T, T> tile, GroupedRows<MmaTiles<kThin, false, kTranspose>> rows,
                             StackedWeights weights) {
  using Tiles = MmaTiles<kThin, false, kTranspose>;
  using Stage = typename Tiles::B;
  constexpr int kAcross = Stage::kWidth / kRun;
  constexpr int kDown = Tiles::kThreads / kAcross;
  constexpr int kRuns = Stage::kHeight / kDown;
  static_assert(kRuns * kRun * Tiles::kThreads == Stage::kHeight * Stage::kWidth);

  const int group = rows.locate(tile);
  if (group < 0) return;
  const float* table = kBits == 4 ? weights.all.shared_code_table() : nullptr;
  const int own_row = static_cast<int>(threadIdx.x) / kAcross;
  const int own_col = static_cast<int>(threadIdx.x) % kAcross * kRun;
  WeightRun<kBits, false> runs[kRuns];
  const auto fetch = [&](int first) {
    const int col = (kTranspose ? first : tile.first_col) + own_col;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int row = (kTranspose ? tile.first_col : first) + own_row + i * kDown;
      const int count = row < weights.rows ? min(weights.cols - col, kRun) : 0;
      runs[i].load(weights.all, group * weights.rows + row, col, count, weights.aligned);
    }
  };
  fetch(0);
  Tiles::multiply(tile, [&](T* stage, int first) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kRun / kChunk; ++chunk) {
        const Pack<kChunk> values = runs[i].expand(chunk, table);
        *reinterpret_cast<uint4*>(stage + (own_row + i * kDown) * Stage::kStride + own_col + chunk * kChunk) =
            make_uint4(rounded_word<T>(values, 0), rounded_word<T>(values, 1), rounded_word<T>(values, 2),
                       rounded_word<T>(values, 3));
      }
    }
    fetch(first + Tiles::kDepth);
  });
}

template <class T, class Tiles>
void launch_tiles(void (*kernel)(ProductTile<T, T>, GroupedRows<Tiles>, StackedWeights),
                  const op::GroupedQuantisedMatmul& op, cudaStream_t stream) {
  const ProductTile<T, T> whole{
      op.out, op.in,        Tensor{}, 0, static_cast<int>(op.out.cols), static_cast<int>(op.in.cols),
      false,  op.transpose, false};
  const StackedWeights weights{
      QuantisedView(op.weights), static_cast<int>(op.weight_rows()), static_cast<int>(op.weight_cols()),
      op.weight_cols() % kRun == 0 && rows_aligned(kVectorWidth<int32_t>, {op.weights.bands.codes})};
  const GroupedRows<Tiles> rows(op.groups, op.out);
  launch(kernel, rows.blocks(), Tiles::kThreads, Tiles::kSharedBytes, stream, whole, rows, weights);
}

template <class T, int kBits>
void launch_quantised(const op::GroupedQuantisedMatmul& op, cudaStream_t stream) {
  if constexpr (!std::is_same_v<T, float>) {
    if (in_chunks(op.out) && in_chunks(op.in)) {
      if (!op.transpose) return launch_tiles(grouped_quantised_kernel<T, kBits, false, false>, op, stream);
      if (is_thin<MmaTiles<true, false, true>>(op.groups, op.out))
        return launch_tiles(grouped_quantised_kernel<T, kBits, true, true>, op, stream);
      return launch_tiles(grouped_quantised_kernel<T, kBits, false, true>, op, stream);
    }
  }
  launch_tiles(grouped_quantised_plain_kernel<T, kBits>, op, stream);
}

}  // namespace

void run(const op::GroupedQuantisedMatmul& op, const Context& context) {
  if (op.out.empty() || op.groups.count() == 0) return;
  const op::QuantisedMatrix& bands = op.weights.bands;
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.out.rows, op.in.cols), {op.in});
  expect_shape(Tensor::dense(nullptr, DType::kInt32, op.groups.count() * op.weight_rows(),
                             code_columns(bands.format, op.weight_cols())),
               {bands.codes});
  with_type(op.out.dtype, [&]<class T>() {
    with_code_bits(bands.format, [&]<int kBits>() { launch_quantised<T, kBits>(op, context.stream); });
  });
}

}  // namespace preftune::cuda
