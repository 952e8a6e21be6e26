// Expanding NF4. A thread's columns lie in one word of codes.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/nf4.cuh"

namespace preftune::cuda {
namespace {

template <class T>
struct DequantizeBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Nf4Matrix weight;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const auto column = static_cast<uint64_t>(col);
    const auto word = static_cast<uint32_t>(*weight.codes.at(row, column / kCodesInWord));
    const unsigned first_code = column % kCodesInWord / N * N;  // The compiler cannot know that N divides `col`.
    const RunScales scales = weight.scales(row, column, N);

    Pack<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = kCodeTable[code_in(word, first_code + i)] * scales[i];
    store(out.at(row, col), values);
  }
};

}  // namespace

void run(const op::Dequantize& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    launch_elementwise(DequantizeBody<T>{op.out, Nf4Matrix(op)}, {op.out}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
