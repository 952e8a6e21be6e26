// The products of any number of experts in one launch, with weights in floating point.
#include <type_traits>

#include "cuda/groups.cuh"
#include "cuda/kernels.h"
#include "cuda/product_mma.cuh"
#include "cuda/product_plain.cuh"

namespace preftune::cuda {
namespace {

template <class Tiles, class T>
__global__ void __launch_bounds__(Tiles::kThreads, 2)
    grouped_kernel(ProductTile<T, T> tile, GroupedRows<Tiles> rows, int64_t weight_step) {
  const int group = rows.locate(tile);
  if (group < 0) return;
  tile.b.data += group * weight_step;
  Tiles::multiply(tile);
}

// An fp32 product with 16-bit weights.
template <class Weight>
__global__ void __launch_bounds__(PlainTiles::kThreads, 2)
    grouped_widening_kernel(ProductTile<float, float> tile, GroupedRows<PlainTiles> rows, Matrix<Weight> weights,
                            int64_t weight_step) {
  const int group = rows.locate(tile);
  if (group < 0) return;
  PlainTiles::multiply(tile, [&](int row, int col, int count) {
    const Weight* from = weights.at(row, group * weight_step + col);
    Pack<PlainTiles::kEach> values;
#pragma unroll
    for (int i = 0; i < PlainTiles::kEach; ++i) values[i] = i < count ? static_cast<float>(from[i]) : 0;
    return values;
  });
}

// Here the groups divide the inner extent, and each has a result of its own. The grid's y is the group.
template <class Tiles, class T>
__global__ void __launch_bounds__(Tiles::kThreads, 2)
    grouped_gradient_kernel(ProductTile<float, T> tile, Matrix<int32_t> bounds, int64_t gradient_step) {
  const int first = bounds.data[blockIdx.y];
  tile.k = bounds.data[blockIdx.y + 1] - first;
  if (tile.k == 0) return;
  place_tile<Tiles>(tile, static_cast<int>(blockIdx.x), (tile.m + Tiles::kRows - 1) / Tiles::kRows,
                    (tile.n + Tiles::kCols - 1) / Tiles::kCols);
  tile.a.data = tile.a.at(first);
  tile.b.data = tile.b.at(first);
  tile.out.data += blockIdx.y * gradient_step;
  Tiles::multiply(tile);
}

template <class T>
ProductTile<T, T> whole_product(const op::GroupedMatmul& op, const Tensor& weight) {
  return {op.out, op.in,        weight,       0, static_cast<int>(op.out.cols), static_cast<int>(op.in.cols),
          false,  op.transpose, op.accumulate};
}

template <class Tiles, class T>
void launch_product(const op::GroupedMatmul& op, cudaStream_t stream) {
  const GroupedRows<Tiles> rows(op.groups, op.out);
  launch(grouped_kernel<Tiles, T>, rows.blocks(), Tiles::kThreads, Tiles::kSharedBytes, stream,
         whole_product<T>(op, op.weights.first), rows, op.weights.step);
}

template <class Weight>
void launch_widening(const op::GroupedMatmul& op, cudaStream_t stream) {
  const GroupedRows<PlainTiles> rows(op.groups, op.out);
  launch(grouped_widening_kernel<Weight>, rows.blocks(), PlainTiles::kThreads, PlainTiles::kSharedBytes, stream,
         whole_product<float>(op, {}), rows, op.weights.first, op.weights.step);
}

template <class Tiles, class T>
void launch_gradient(const op::GroupedGradient& op, cudaStream_t stream) {
  const auto m = static_cast<int>(op.out_gradient.cols);
  const auto n = static_cast<int>(op.in.cols);
  const ProductTile<float, T> whole{op.gradients.first, op.out_gradient, op.in, m, n, 0, true, false, true};
  const dim3 grid(ceil_div(m, Tiles::kRows) * ceil_div(n, Tiles::kCols), op.groups.count());
  launch(grouped_gradient_kernel<Tiles, T>, grid, Tiles::kThreads, Tiles::kSharedBytes, stream, whole,
         op.groups.bounds(), op.gradients.step);
}

}  // namespace

void run(const op::GroupedMatmul& op, const Context& context) {
  if (op.out.empty() || op.groups.count() == 0) return;
  const Tensor& weight = op.weights.first;
  const int64_t n = op.out.cols;
  const int64_t k = op.in.cols;
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.out.rows, k), {op.in});
  expect_shape(Tensor::dense(nullptr, weight.dtype, op.transpose ? n : k, op.transpose ? k : n), {weight});
  with_type(op.out.dtype, [&]<class T>() {
    auto* start = launch_product<PlainTiles, T>;
    if constexpr (std::is_same_v<T, float>) {
      if (weight.dtype == DType::kBf16) start = launch_widening<__nv_bfloat16>;
      if (weight.dtype == DType::kFp16) start = launch_widening<__half>;
    } else if (in_chunks(op.weights) && in_chunks(op.out) && in_chunks(op.in)) {
      using Thin = MmaTiles<true, false, true>;
      start = !op.transpose                      ? launch_product<MmaTiles<false, false, false>, T>
              : is_thin<Thin>(op.groups, op.out) ? launch_product<Thin, T>
                                                 : launch_product<MmaTiles<false, false, true>, T>;
    }
    start(op, context.stream);
  });
}

void run(const op::GroupedGradient& op, const Context& context) {
  if (op.out_gradient.empty() || op.in.empty() || op.groups.count() == 0) return;
  expect_shape(Tensor::dense(nullptr, op.in.dtype, op.in.rows, op.out_gradient.cols), {op.out_gradient});
  expect_shape(Tensor::dense(nullptr, DType::kFp32, op.out_gradient.cols, op.in.cols), {op.gradients.first});
  with_type(op.in.dtype, [&]<class T>() {
    auto* start = launch_gradient<PlainTiles, T>;
    if constexpr (!std::is_same_v<T, float>) {
      if (in_chunks(op.gradients) && in_chunks(op.out_gradient) && in_chunks(op.in))
        start = launch_gradient<MmaTiles<false, true, false>, T>;
    }
    start(op, context.stream);
  });
}

}  // namespace preftune::cuda
