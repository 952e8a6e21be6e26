// Expanding NF4. A thread's columns lie in one word of codes, and in one block or two.
#include <cmath>

#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "tensor/nf4.h"

namespace preftune::cuda {
namespace {

// In global memory, where a warp's look-ups meet in one cache line. Constant memory would serve them one by one, and
// an array in a function would be copied to each thread's local memory.
alignas(sizeof(kNf4Codes)) __device__ const auto kCodeTable = kNf4Codes;

constexpr unsigned kCodesInWord = 8;

template <class T>
struct DequantizeBody {
  static constexpr int kWidth = kVectorWidth<T>;
  Matrix<T> out;
  Matrix<int32_t> codes;
  Matrix<float> scales;  // Without double quantisation. With it, the next four.
  Matrix<int32_t> scale_bytes;
  Matrix<float> scale_codes;
  Matrix<float> scale_scales;
  float scale_offset;
  int64_t first_index;
  int64_t global_cols;

  // `block` counts in the global matrix, and `place` in this row of the scales.
  __device__ float scale_of(int64_t row, uint64_t block, int64_t place) const {
    if (scales.data != nullptr) return *scales.at(row, place);
    const uint8_t byte = reinterpret_cast<const uint8_t*>(scale_bytes.at(row))[place];
    // A plain product would be fused with the sum, and so not be rounded.
    return fmaf(scale_codes.data[byte], scale_scales.data[block / kNf4ScaleBlock], 0.0F) + scale_offset;
  }

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    const auto column = static_cast<uint64_t>(col);
    const auto word = static_cast<uint32_t>(*codes.at(row, column / kCodesInWord));
    const unsigned first_code = column % kCodesInWord / N * N;  // The compiler cannot know that N divides `col`.

    const uint64_t row_start = first_index + row * global_cols;
    const uint64_t block = (row_start + column) / kNf4Block;
    const int64_t place = block - row_start / kNf4Block;
    const auto left_in_block = static_cast<int>(kNf4Block - (row_start + column) % kNf4Block);
    const float scale = scale_of(row, block, place);
    const float next_scale = left_in_block < N ? scale_of(row, block + 1, place + 1) : 0;

    Pack<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t code = word >> 4 * ((first_code + i) ^ 1) & 15;  // A byte's high half comes first.
      values[i] = kCodeTable[code] * (i < left_in_block ? scale : next_scale);
    }
    store(out.at(row, col), values);
  }
};

}  // namespace

void run(const op::Dequantize& op, const Context& context) {
  const bool twice = !op.scale_codes.empty();
  with_type(op.out.dtype, [&]<class T>() {
    const DequantizeBody<T> body{op.out,
                                 op.codes,
                                 twice ? Tensor{} : op.scales,
                                 twice ? op.scales : Tensor{},
                                 op.scale_codes,
                                 op.scale_scales,
                                 op.scale_offset,
                                 op.first_index,
                                 op.global_cols};
    launch_elementwise(body, {op.out}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
