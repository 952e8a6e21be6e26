// Dropout. The mask is a hash of each element's place, so it is never stored.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct DropoutBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<T> in;
  Matrix<int32_t> row_keys;
  uint32_t seed;
  uint32_t first_column;
  float rate;
  float scale;
  bool accumulate;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const Pack<N> values = load<N>(in.at(row, col));
    Pack<N> result = accumulate ? load<N>(out.at(row, col)) : Pack<N>{};
    const auto key = static_cast<uint32_t>(row_keys.data[row]);
    const uint32_t column = first_column + static_cast<uint32_t>(col);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (op::dropout_keeps(seed, key, column + i, rate)) result[i] += scale * values[i];
    }
    store(out.at(row, col), result);
  }
};

}  // namespace

void run(const op::Dropout& op, const Context& context) {
  const float scale = 1 / (1 - op.rate);
  with_type(op.out.dtype, [&]<class T>() {
    const DropoutBody<T> body{op.out, op.in, op.row_keys, op.seed, op.first_column, op.rate, scale, op.accumulate};
    launch_elementwise(body, {op.out, op.in}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
