// Quantises rectangles of a global matrix to NF4 on the host, so that the values do not depend on how it is divided.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tensor/tensor_source.h"

namespace preftune::inline tensor {

// The shapes of op::Dequantize's int32 or fp32 tensors, for one row of a box that is `cols` wide.
int64_t nf4_code_columns(int64_t cols);
int64_t nf4_scale_columns(const TensorInfo& matrix, const Box& box, bool double_quantised);

// The table of op::Dequantize::scale_codes.
std::span<const float> nf4_scale_codes();

// For one global matrix: first every box's codes, then finish(), then every box's scales.
class Nf4Quantizer {
 public:
  explicit Nf4Quantizer(const TensorInfo& matrix);

  // Reads the box, widened to whole blocks, and fills the host tensor `codes` as op::Dequantize takes it.
  void quantize(TensorSource& source, const Box& box, const Tensor& codes);

  // One for each block of the matrix; +0 for those that no box has touched. Before double quantisation, ranks that
  // hold different boxes complete each other's.
  std::span<float> block_scales() { return block_scales_; }

  void finish(bool double_quantised);

  // What op::Dequantize multiplies this block's codes by.
  float scale_of(int64_t block) const;

  // Fills the host tensor `scales` as op::Dequantize takes it.
  void scales_of(const Box& box, const Tensor& scales) const;
  std::span<const float> scale_scales() const { return scale_scales_; }  // Empty without double quantisation.
  float scale_offset() const { return scale_offset_; }

 private:
  TensorInfo matrix_;
  std::vector<float> block_scales_;
  std::vector<uint8_t> scale_bytes_;
  std::vector<float> scale_scales_;
  float scale_offset_ = 0;
};

}  // namespace preftune::inline tensor
