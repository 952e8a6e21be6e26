// The products of many experts in one launch. The host does not know how many rows each has, so the grid is as large
// as any split could need, and each block finds its tile from the offsets, or that it has none.
#include <algorithm>
#include <type_traits>

#include "backend/expert_operations.h"
#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/product_mma.cuh"
#include "cuda/product_plain.cuh"

namespace preftune::cuda {
namespace {

constexpr int kGroupsInLaunch = 64;
// Neighbouring blocks go down this many tiles before they move across, so those that run together share their factors
// in the L2 cache.
constexpr int kBandTiles = 8;

// With `transpose_a` the groups divide the inner extent and own their results. Else they divide the rows and own `b`.
template <class Out, class T>
struct GroupedProduct {
  // False if this block has no tile.
  template <class Tiles>
  __device__ __forceinline__ bool locate(ProductTile<Out, T>& tile) const {
    const int across = (whole.n + Tiles::kCols - 1) / Tiles::kCols;
    auto index = static_cast<int>(blockIdx.x);
    for (int group = 0; group < groups; ++group) {
      const int first = offsets.data[group];
      const int rows = offsets.data[group + 1] - first;
      const int down = rows == 0 ? 0 : ((whole.transpose_a ? whole.m : rows) + Tiles::kRows - 1) / Tiles::kRows;
      if (index >= down * across) {
        index -= down * across;
        continue;
      }
      const int band = index / (kBandTiles * across) * kBandTiles;
      const int height = min(down - band, kBandTiles);
      index -= band * across;
      tile.first_row = (band + index % height) * Tiles::kRows;
      tile.first_col = index / height * Tiles::kCols;
      tile.a.data = whole.a.at(first);
      tile.b.data = whole.transpose_a ? whole.b.at(first) : static_cast<T*>(own[group]);
      tile.out.data = whole.transpose_a ? static_cast<Out*>(own[group]) : whole.out.at(first);
      tile.m = whole.transpose_a ? whole.m : rows;
      tile.k = whole.transpose_a ? rows : whole.k;
      return true;
    }
    return false;
  }

  ProductTile<Out, T> whole;
  Matrix<int32_t> offsets;
  int groups;
  void* own[kGroupsInLaunch];
};

template <class Tiles, class Out, class T>
__global__ void __launch_bounds__(Tiles::kThreads, 2)
    grouped_kernel(const __grid_constant__ GroupedProduct<Out, T> product) {
  ProductTile<Out, T> tile = product.whole;
  if (product.template locate<Tiles>(tile)) Tiles::multiply(tile);
}

template <class Tiles, class Out, class T>
void launch_groups(const ProductTile<Out, T>& whole, std::span<const Tensor> own, const op::Groups& groups,
                   cudaStream_t stream) {
  for (int64_t first = 0; first < std::ssize(own); first += kGroupsInLaunch) {
    const int64_t count = std::min<int64_t>(std::ssize(own) - first, kGroupsInLaunch);
    GroupedProduct<Out, T> product{whole,
                                   groups.offsets.slice_cols(Range{0, count + 1}.shifted(groups.first + first)),
                                   static_cast<int>(count),
                                   {}};
    for (int64_t i = 0; i < count; ++i) product.own[i] = own[first + i].data;
    // Each group may end in a tile that is not full.
    const int64_t full = ceil_div(whole.m, Tiles::kRows);
    const int64_t down = whole.transpose_a ? count * full : std::min<int64_t>(full + count - 1, whole.m);
    launch(grouped_kernel<Tiles, Out, T>, static_cast<unsigned>(down * ceil_div(whole.n, Tiles::kCols)),
           Tiles::kThreads, Tiles::kSharedBytes, stream, product);
  }
}

bool suits_tensor_cores(std::span<const Tensor> own, const Tensor& a, const Tensor& b) {
  const auto in_chunks = [](const Tensor& tensor) {
    return tensor.cols % kChunk == 0 && rows_aligned(kChunk, {tensor});
  };
  return in_chunks(a) && in_chunks(b) && std::ranges::all_of(own, in_chunks);
}

}  // namespace

void run(const op::GroupedMatmul& op, const Context& context) {
  if (op.out.empty() || op.weights.empty()) return;
  const auto m = static_cast<int>(op.out.rows);
  const auto n = static_cast<int>(op.out.cols);
  const auto k = static_cast<int>(op.in.cols);
  expect_shape(Tensor::dense(nullptr, op.in.dtype, m, k), {op.in});
  expect_alike(Tensor::dense(nullptr, op.in.dtype, op.transpose ? n : k, op.transpose ? k : n), op.weights);
  with_type(op.out.dtype, [&]<class T>() {
    const ProductTile<T, T> whole{op.out, op.in, op.weights.front(), m, n, k, false, op.transpose, op.accumulate};
    auto* start = launch_groups<PlainTiles, T, T>;
    if constexpr (!std::is_same_v<T, float>) {
      using Thin = MmaTiles<true, false, true>;
      const bool thin = op.groups.usual_rows(m, 1) <= Thin::kRows || n <= Thin::kCols;
      if (suits_tensor_cores(op.weights, op.out, op.in)) {
        start = !op.transpose ? launch_groups<MmaTiles<false, false, false>, T, T>
                : thin        ? launch_groups<Thin, T, T>
                              : launch_groups<MmaTiles<false, false, true>, T, T>;
      }
    }
    start(whole, op.weights, op.groups, context.stream);
  });
}

void run(const op::GroupedGradient& op, const Context& context) {
  if (op.out_gradient.empty() || op.in.empty() || op.gradients.empty()) return;
  const auto m = static_cast<int>(op.out_gradient.cols);
  const auto n = static_cast<int>(op.in.cols);
  const auto k = static_cast<int>(op.in.rows);
  expect_shape(Tensor::dense(nullptr, op.in.dtype, k, m), {op.out_gradient});
  expect_alike(Tensor::dense(nullptr, DType::kFp32, m, n), op.gradients);
  with_type(op.in.dtype, [&]<class T>() {
    const ProductTile<float, T> whole{op.gradients.front(), op.out_gradient, op.in, m, n, k, true, false, true};
    auto* start = launch_groups<PlainTiles, float, T>;
    if constexpr (!std::is_same_v<T, float>) {
      if (suits_tensor_cores(op.gradients, op.out_gradient, op.in))
        start = launch_groups<MmaTiles<false, true, false>, float, T>;
    }
    start(whole, op.gradients, op.groups, context.stream);
  });
}

}  // namespace preftune::cuda
