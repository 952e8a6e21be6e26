// How a frozen matrix is held. A quantised format keeps a short code for each value, and scales that runs of values
// share. The runs are those of the global matrix, so every layout holds the same values.
//
// The shapes here are those of op::QuantisedMatrix's tensors. Only this file, the quantizers and the kernels tell the
// formats apart.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "tensor/mxfp4.h"
#include "tensor/nf4.h"
#include "tensor/tensor_source.h"

namespace preftune::inline tensor {

enum class WeightFormat : uint8_t {
  kFloat,      // fp32, bf16 or fp16.
  kNf4,        // bitsandbytes' NF4 (tensor/nf4.h), with fp32 scales.
  kNf4Double,  // NF4 with double quantisation: a scale is a byte.
  kInt8,       // bitsandbytes' 8-bit weights: a signed byte, times the row's largest magnitude over 127.
  kMxfp4,      // OCP's MXFP4 (tensor/mxfp4.h). Only weights that are published in it are held so.
};

constexpr bool is_quantised(WeightFormat format) { return format != WeightFormat::kFloat; }
constexpr int code_bits(WeightFormat format) { return format == WeightFormat::kInt8 ? 8 : 4; }
constexpr bool has_byte_scales(WeightFormat format) {
  return format == WeightFormat::kNf4Double || format == WeightFormat::kMxfp4;
}

// For a format of 4 bits: how many neighbours share a scale, and what its 16 codes stand for.
constexpr int64_t block_size(WeightFormat format) { return format == WeightFormat::kMxfp4 ? kMxfp4Block : kNf4Block; }
constexpr const std::array<float, 16>& code_values(WeightFormat format) {
  return format == WeightFormat::kMxfp4 ? kMxfp4Codes : kNf4Codes;
}

// For messages: "NF4", "NF4, doubly quantised", "8 bits" or "MXFP4".
std::string_view name_of(WeightFormat format);

// The int32 words that hold the codes of `cols` values.
constexpr int64_t code_columns(WeightFormat format, int64_t cols) { return ceil_div(cols, 32 / code_bits(format)); }

// The type and the length of a row of scales, for a box of a global matrix.
constexpr DType scale_type(WeightFormat format) { return has_byte_scales(format) ? DType::kInt32 : DType::kFp32; }
int64_t scale_columns(WeightFormat format, const TensorInfo& matrix, const Box& box);

// What decodes quantised scales: a table that all matrices share, and the length of each matrix's own. Both are empty
// in a format whose scales are fp32, and MXFP4 has only the first.
std::span<const float> scale_codes(WeightFormat format);
int64_t scale_table_columns(WeightFormat format, const TensorInfo& matrix);

// Quantises boxes of one global matrix on the host: first every box's codes, then finish(), then every box's scales.
class Quantizer {
 public:
  virtual ~Quantizer() = default;

  // Fills the host tensor `codes`. It reads beyond the box where a scale covers values outside it.
  virtual void quantize(TensorSource& source, const Box& box, const Tensor& codes) = 0;

  // Every scale of the matrix, and +0 for those that no box has touched. Ranks that hold different boxes complete each
  // other's before finish().
  virtual std::span<float> block_scales() = 0;
  virtual void finish() {}

  // Fills the host tensor `scales`, which may have spare columns.
  virtual void scales_of(const Box& box, const Tensor& scales) const = 0;
  virtual std::span<const float> scale_table() const { return {}; }

  // The values of these whole rows, from their codes. `out` is fp32.
  virtual void dequantize(const Tensor& out, Range rows, const Tensor& codes) const = 0;
};

std::unique_ptr<Quantizer> make_quantizer(WeightFormat format, const TensorInfo& matrix);

}  // namespace preftune::inline tensor
