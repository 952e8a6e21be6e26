#include "tensor/int8_quantizer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "tensor/boxes.h"

namespace preftune::inline tensor {
namespace {

constexpr float kLargestCode = 127;

// NaN if any value is. Magnitudes are ordered as their bits are.
float largest_magnitude(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
  return std::bit_cast<float>(largest);
}

}  // namespace

void Int8Quantizer::quantize(TensorSource& source, const Box& box, const Tensor& codes) {
  if (box.size() == 0) return source.read(matrix_, {}, {});  // So that every rank finds a missing tensor.
  require(lies_in(matrix_, box) && codes.dtype == DType::kInt32 && codes.rows == box.rows.size() &&
              codes.cols == code_columns(WeightFormat::kInt8, box.cols.size()),
          "the codes fit a box of the matrix");
  for_each_band({box.rows, {0, matrix_.cols()}}, DType::kFp32, [&](const Box& band, const Tensor& values) {
    source.read(matrix_, band, values);
    for (int64_t row = band.rows.begin; row < band.rows.end; ++row) {
      const std::span whole_row(values.row<float>(row - band.rows.begin), values.cols);
      const float largest = largest_magnitude(whole_row);
      row_scales_[row] = largest / kLargestCode;
      auto* const bytes = codes.row<int8_t>(row - box.rows.begin);
      std::fill_n(bytes, codes.cols * size_of(codes.dtype), 0);
      const float factor = kLargestCode / largest;
      // A row of zeros keeps codes of zero. So does one that is not finite, which then shows in its scale.
      if (!std::isnormal(factor)) continue;
      std::ranges::transform(whole_row.subspan(box.cols.begin, box.cols.size()), bytes,
                             [&](float value) { return static_cast<int8_t>(std::rint(value * factor)); });
    }
  });
}

void Int8Quantizer::scales_of(const Box& box, const Tensor& scales) const {
  if (box.size() == 0) return;
  require(lies_in(matrix_, box) && scales.dtype == DType::kFp32 && scales.rows == box.rows.size() && scales.cols == 1,
          "the scales fit a box of the matrix");
  for (int64_t row = 0; row < scales.rows; ++row) *scales.row<float>(row) = row_scales_[box.rows.begin + row];
}

void Int8Quantizer::dequantize(const Tensor& out, Range rows, const Tensor& codes) const {
  for (int64_t row = 0; row < rows.size(); ++row) {
    const float scale = row_scales_[rows.begin + row];
    const auto* bytes = codes.row<const int8_t>(row);
    std::transform(bytes, bytes + out.cols, out.row<float>(row),
                   [&](int8_t code) { return static_cast<float>(code) * scale; });
  }
}

}  // namespace preftune::inline tensor
