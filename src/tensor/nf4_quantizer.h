// Quantises boxes of a global matrix to NF4 on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tensor/weight_format.h"

namespace preftune::inline tensor {

// scale_columns() and scale_codes() of the two NF4 formats.
int64_t nf4_scale_columns(const TensorInfo& matrix, const Box& box, bool double_quantised);
std::span<const float> nf4_scale_codes();

class Nf4Quantizer final : public Quantizer {
 public:
  Nf4Quantizer(const TensorInfo& matrix, bool double_quantised);

  void quantize(TensorSource& source, const Box& box, const Tensor& codes) override;
  std::span<float> block_scales() override { return block_scales_; }
  void finish() override;
  void scales_of(const Box& box, const Tensor& scales) const override;
  std::span<const float> scale_table() const override { return scale_table_; }
  void dequantize(const Tensor& out, Range rows, const Tensor& codes) const override;

  // What this block's codes are multiplied by.
  float scale_of(int64_t block) const;

 private:
  TensorInfo matrix_;
  bool double_quantised_;
  std::vector<float> block_scales_;
  std::vector<uint8_t> scale_bytes_;
  std::vector<float> scale_table_;  // The scales' mean, and then a scale for every 256 of them.
};

}  // namespace preftune::inline tensor
