// How a kernel reads a rectangle of an NF4 matrix, as op::Dequantize describes it.
#pragma once

#include <cmath>

#include "backend/operations.h"
#include "cuda/matrix.cuh"
#include "tensor/nf4.h"

namespace preftune::cuda {

// In global memory, where a warp's look-ups meet in one cache line. Constant memory would serve them one by one, and
// an array in a function would be copied to each thread's local memory.
alignas(sizeof(kNf4Codes)) __device__ const auto kCodeTable = kNf4Codes;

inline constexpr int kCodesInWord = 8;

// A byte's high half comes first.
__device__ __forceinline__ uint32_t code_in(uint32_t word, unsigned place) { return word >> 4 * (place ^ 1) & 15; }

// The scales of at most 64 neighbours in a row, which lie in one block or two.
struct RunScales {
  __device__ float operator[](int i) const { return i < in_first ? first : second; }

  float first;
  float second;
  int in_first;
};

class Nf4Matrix {
 public:
  explicit Nf4Matrix(const op::Dequantize& op)
      : codes(op.codes),
        scales_(op.scale_codes.empty() ? op.scales : Tensor{}),
        scale_bytes_(op.scale_codes.empty() ? Tensor{} : op.scales),
        scale_codes_(op.scale_codes),
        scale_scales_(op.scale_scales),
        scale_offset_(op.scale_offset),
        first_index_(op.first_index),
        global_cols_(op.global_cols) {}

  // Of `count` columns from `col`, all inside the row.
  __device__ RunScales scales(int64_t row, uint64_t col, int count) const {
    const uint64_t row_start = first_index_ + row * global_cols_;
    const uint64_t block = (row_start + col) / kNf4Block;
    const int64_t place = block - row_start / kNf4Block;
    const auto in_first = static_cast<int>(kNf4Block - (row_start + col) % kNf4Block);
    return {scale_of(row, block, place), in_first < count ? scale_of(row, block + 1, place + 1) : 0, in_first};
  }

  Matrix<int32_t> codes;

 private:
  // `block` counts in the global matrix, and `place` in this row of the scales.
  __device__ float scale_of(int64_t row, uint64_t block, int64_t place) const {
    if (scales_.data != nullptr) return *scales_.at(row, place);
    const uint8_t byte = reinterpret_cast<const uint8_t*>(scale_bytes_.at(row))[place];
    // A plain product would be fused with the sum, and so not be rounded.
    return fmaf(scale_codes_.data[byte], scale_scales_.data[block / kNf4ScaleBlock], 0.0F) + scale_offset_;
  }

  Matrix<float> scales_;  // Without double quantisation. With it, the next four.
  Matrix<int32_t> scale_bytes_;
  Matrix<float> scale_codes_;
  Matrix<float> scale_scales_;
  float scale_offset_;
  int64_t first_index_;
  int64_t global_cols_;
};

}  // namespace preftune::cuda
