// Rounds a matrix to MXFP4. A block's scale is the power of two that brings its largest magnitude between 4 and 8, and
// each value takes the nearest code. Values that were read from MXFP4 therefore come out exactly as they went in.
#pragma once

#include <vector>

#include "tensor/weight_format.h"

namespace preftune::inline tensor {

// The value of each scale's byte.
std::span<const float> mxfp4_scale_codes();
// The int32 words that hold a row's scales, for these columns.
int64_t mxfp4_scale_columns(Range cols);

class Mxfp4Quantizer final : public Quantizer {
 public:
  // The matrix's rows are made of whole blocks.
  explicit Mxfp4Quantizer(const TensorInfo& matrix);

  void quantize(TensorSource& source, const Box& box, const Tensor& codes) override;
  std::span<float> block_scales() override { return block_scales_; }
  void scales_of(const Box& box, const Tensor& scales) const override;
  void dequantize(const Tensor& out, Range rows, const Tensor& codes) const override;

 private:
  TensorInfo matrix_;
  int64_t blocks_in_row_;
  std::vector<float> block_scales_;
};

}  // namespace preftune::inline tensor
