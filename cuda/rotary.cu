// Rotary positions, in place. A thread owns both values of each of its pairs.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"

namespace preftune::cuda {
namespace {

template <class T>
struct RotaryBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> heads;
  Matrix<float> table;
  Matrix<int32_t> positions;
  unsigned head_size;
  unsigned half;  // Pairs in a head.
  float sign;

  // `pair` counts through the pairs of all of a token's heads.
  template <int N>
  __device__ void apply(int64_t token, int64_t pair) const {
    const unsigned head = static_cast<unsigned>(pair) / half;
    const unsigned in_head = static_cast<unsigned>(pair) % half;
    T* first = heads.at(token, head * head_size + in_head);
    const Pack<N> a = load<N>(first);
    const Pack<N> b = load<N>(first + half);
    const float* angles = table.at(positions.data[token], in_head);
    const Pack<N> cosine = load<N>(angles);
    const Pack<N> sine = load<N>(angles + half);
    Pack<N> new_a;
    Pack<N> new_b;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      new_a[i] = a[i] * cosine[i] - b[i] * sign * sine[i];
      new_b[i] = b[i] * cosine[i] + a[i] * sign * sine[i];
    }
    store(first, new_a);
    store(first + half, new_b);
  }
};

}  // namespace

void run(const op::Rotary& op, const Context& context) {
  if (op.heads.empty()) return;
  const auto head_size = static_cast<unsigned>(op.head_size);
  const auto half = static_cast<unsigned>(op.table.cols / 2);
  with_type(op.heads.dtype, [&]<class T>() {
    constexpr int kWidth = RotaryBody<T>::kWidth;
    const bool aligned = half % kWidth == 0 && head_size % kWidth == 0 && rows_aligned(kWidth, {op.heads, op.table});
    launch_elementwise(RotaryBody<T>{op.heads, op.table, op.positions, head_size, half, op.inverse ? -1.0F : 1.0F},
                       op.heads.rows, op.heads.cols / head_size * half, aligned, context.stream);
  });
}

}  // namespace preftune::cuda
