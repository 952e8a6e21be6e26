// Expanding quantised weights.
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/quantised.cuh"

namespace preftune::cuda {
namespace {

template <class T, int kBits>
struct DequantizeBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  QuantisedView weight;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    store(out.at(row, col), weight.values<kBits, N>(row, col, N));
  }
};

}  // namespace

void run(const op::Dequantize& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    with_code_bits(op.weight.format, [&]<int kBits>() {
      launch_elementwise(DequantizeBody<T, kBits>{op.out, QuantisedView(op.weight)}, {op.out}, {}, context.stream);
    });
  });
}

}  // namespace preftune::cuda
