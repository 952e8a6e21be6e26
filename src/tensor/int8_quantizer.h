// bitsandbytes' int8 weights. With m the largest magnitude in a row of the global matrix, a value x has the code
// round(x * (127 / m)), with ties to even, and stands for code * (m / 127).
#pragma once

#include <vector>

#include "tensor/weight_format.h"

namespace preftune::inline tensor {

class Int8Quantizer final : public Quantizer {
 public:
  explicit Int8Quantizer(const TensorInfo& matrix) : matrix_(matrix), row_scales_(matrix.rows()) {}

  void quantize(TensorSource& source, const Box& box, const Tensor& codes) override;
  std::span<float> block_scales() override { return row_scales_; }
  void scales_of(const Box& box, const Tensor& scales) const override;
  void dequantize(const Tensor& out, Range rows, const Tensor& codes) const override;

 private:
  TensorInfo matrix_;
  std::vector<float> row_scales_;
};

}  // namespace preftune::inline tensor
