// Scaling a matrix, as a whole and row by row.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct ScaleBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<T> in;
  Matrix<float> row_scales;
  float scale;
  bool accumulate;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const Pack<N> values = load<N>(in.at(row, col));
    Pack<N> result = accumulate ? load<N>(out.at(row, col)) : Pack<N>{};
    const float factor = row_scales.data == nullptr ? scale : scale * row_scales.data[row];
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] += factor * values[i];
    store(out.at(row, col), result);
  }
};

}  // namespace

void run(const op::Scale& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    launch_elementwise(ScaleBody<T>{op.out, op.in, op.row_scales, op.scale, op.accumulate}, {op.out, op.in}, {},
                       context.stream);
  });
}

}  // namespace preftune::cuda
