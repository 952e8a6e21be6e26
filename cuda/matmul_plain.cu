// A tiled matrix product on the ordinary cores. It takes any shape, stride and alignment.
#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/matrix.cuh"

namespace preftune::cuda {
namespace {

// A block of kSide x kSide threads makes a tile of the result, kEach x kEach values a thread.
constexpr int kSide = 16;
constexpr int kEach = 4;
constexpr int kTile = kSide * kEach;
constexpr int kDepth = 16;
constexpr int kPitch = kTile + 1;  // Odd, so that writing down a column meets no bank twice.

// A factor, seen as [outer, inner], where the product sums over `inner`.
template <class T>
struct Factor {
  Matrix<T> matrix;
  int64_t outer;
  bool inner_is_contiguous;

  // Fills tile[kDepth, kPitch], with zeros beyond the edges.
  __device__ void load_tile(float* tile, int64_t first_outer, int64_t first_inner, int64_t inner) const {
    for (unsigned i = threadIdx.y * kSide + threadIdx.x; i < kTile * kDepth; i += kSide * kSide) {
      const unsigned across = inner_is_contiguous ? i / kDepth : i % kTile;
      const unsigned down = inner_is_contiguous ? i % kDepth : i / kTile;
      const int64_t o = first_outer + across;
      const int64_t k = first_inner + down;
      float value = 0;
      if (o < outer && k < inner) value = static_cast<float>(inner_is_contiguous ? *matrix.at(o, k) : *matrix.at(k, o));
      tile[down * kPitch + across] = value;
    }
  }
};

template <class Out, class T>
__global__ void __launch_bounds__(kSide* kSide)
    matmul_kernel(Matrix<Out> out, Factor<T> a, Factor<T> b, int64_t inner, unsigned tiles_in_row, bool accumulate) {
  const int64_t first_row = int64_t{blockIdx.x / tiles_in_row} * kTile;
  const int64_t first_col = int64_t{blockIdx.x % tiles_in_row} * kTile;
  float* a_tile = dyn_smem<float>();
  float* b_tile = a_tile + kDepth * kPitch;
  float sums[kEach * kEach] = {};
  for (int64_t first_inner = 0; first_inner < inner; first_inner += kDepth) {
    a.load_tile(a_tile, first_row, first_inner, inner);
    b.load_tile(b_tile, first_col, first_inner, inner);
    __syncthreads();
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i) {
        sums[i] +=
            a_tile[k * kPitch + i / kEach * kSide + threadIdx.y] * b_tile[k * kPitch + i % kEach * kSide + threadIdx.x];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int64_t row = first_row + i / kEach * kSide + threadIdx.y;
    const int64_t col = first_col + i % kEach * kSide + threadIdx.x;
    if (row >= a.outer || col >= b.outer) continue;
    Out* result = out.at(row, col);
    *result = static_cast<Out>(accumulate ? static_cast<float>(*result) + sums[i] : sums[i]);
  }
}

template <class Out, class T>
void launch_matmul(const op::Matmul& op, cudaStream_t stream) {
  const auto tiles_in_row = static_cast<unsigned>(ceil_div(op.out.cols, kTile));
  const auto tiles = static_cast<unsigned>(ceil_div(op.out.rows, kTile) * tiles_in_row);
  launch(matmul_kernel<Out, T>, tiles, dim3(kSide, kSide), sizeof(float) * 2 * kDepth * kPitch, stream, op.out,
         Factor<T>{op.a, op.out.rows, !op.transpose_a}, Factor<T>{op.b, op.out.cols, op.transpose_b},
         op.transpose_a ? op.a.rows : op.a.cols, tiles_in_row, op.accumulate);
}

}  // namespace

void plain_matmul(const op::Matmul& op, const Context& context) {
  with_type(op.a.dtype, [&]<class T>() {
    (op.out.dtype == DType::kFp32 ? launch_matmul<float, T> : launch_matmul<T, T>)(op, context.stream);
  });
}

}  // namespace preftune::cuda
