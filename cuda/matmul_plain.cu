// A whole matrix product on the ordinary cores.
#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/product_plain.cuh"

namespace preftune::cuda {
namespace {

template <class Out, class T>
__global__ void __launch_bounds__(PlainTiles::kThreads) matmul_kernel(ProductTile<Out, T> tile, unsigned tiles_in_row) {
  tile.first_row = static_cast<int>(blockIdx.x / tiles_in_row) * PlainTiles::kRows;
  tile.first_col = static_cast<int>(blockIdx.x % tiles_in_row) * PlainTiles::kCols;
  PlainTiles::multiply(tile);
}

template <class Out, class T>
void launch_matmul(const op::Matmul& op, cudaStream_t stream) {
  const auto tiles_in_row = static_cast<unsigned>(ceil_div(op.out.cols, PlainTiles::kCols));
  const auto tiles = static_cast<unsigned>(ceil_div(op.out.rows, PlainTiles::kRows) * tiles_in_row);
  const ProductTile<Out, T> whole{op.out,
                                  op.a,
                                  op.b,
                                  static_cast<int>(op.out.rows),
                                  static_cast<int>(op.out.cols),
                                  static_cast<int>(op.inner()),
                                  op.transpose_a,
                                  op.transpose_b,
                                  op.accumulate};
  launch(matmul_kernel<Out, T>, tiles, PlainTiles::kThreads, PlainTiles::kSharedBytes, stream, whole, tiles_in_row);
}

}  // namespace

void plain_matmul(const op::Matmul& op, const Context& context) {
  with_type(op.a.dtype, [&]<class T>() {
    (op.out.dtype == DType::kFp32 ? launch_matmul<float, T> : launch_matmul<T, T>)(op, context.stream);
  });
}

}  // namespace preftune::cuda
