#include "tensor/mxfp4_quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "tensor/boxes.h"
#include "tensor/mxfp4.h"

namespace preftune::inline tensor {
namespace {

constexpr int64_t kScalesInWord = 4;
constexpr int kLargestCodeExponent = 2;
constexpr int kNanByte = 255;
constexpr int kMagnitudes = 8;  // The other half of the codes are their negatives.

Range blocks_of(Range cols) { return {cols.begin / kMxfp4Block, ceil_div(cols.end, kMxfp4Block)}; }
int exponent_bits(float value) { return static_cast<int>(std::bit_cast<uint32_t>(value) >> 23 & 255); }

// Writes the index of each value's code, and returns the scale. A value that is not finite makes the scale NaN.
float quantize_block(const float* values, uint8_t* indices) {
  int largest = 0;
  for (int i = 0; i < kMxfp4Block; ++i) largest = std::max(largest, exponent_bits(values[i]));
  const float scale = mxfp4_scale(largest == kNanByte ? kNanByte : std::max(largest - kLargestCodeExponent, 0));
  const float inverse = 1 / scale;
  std::array<int32_t, kMxfp4Block> codes;
  for (int i = 0; i < kMxfp4Block; ++i) codes[i] = std::signbit(values[i]) ? kMagnitudes : 0;
  for (int code = 1; code < kMagnitudes; ++code) {
    const float midpoint = (kMxfp4Codes[code - 1] + kMxfp4Codes[code]) / 2;
    for (int i = 0; i < kMxfp4Block; ++i) codes[i] += std::abs(values[i]) * inverse > midpoint ? 1 : 0;
  }
  for (int i = 0; i < kMxfp4Block; ++i) indices[i] = static_cast<uint8_t>(codes[i]);
  return scale;
}

}  // namespace

std::span<const float> mxfp4_scale_codes() {
  static const auto codes = [] {
    std::array<float, 256> table{};
    for (size_t byte = 0; byte < table.size(); ++byte) table[byte] = mxfp4_scale(static_cast<uint8_t>(byte));
    return table;
  }();
  return codes;
}

int64_t mxfp4_scale_columns(Range cols) { return ceil_div(blocks_of(cols).size(), kScalesInWord); }

Mxfp4Quantizer::Mxfp4Quantizer(const TensorInfo& matrix)
    : matrix_(matrix), blocks_in_row_(matrix.cols() / kMxfp4Block), block_scales_(matrix.rows() * blocks_in_row_) {
  require(matrix.cols() % kMxfp4Block == 0, "a row in MXFP4 is made of whole blocks");
}

void Mxfp4Quantizer::quantize(TensorSource& source, const Box& box, const Tensor& codes) {
  if (box.size() == 0) return source.read(matrix_, {}, {});  // So that every rank finds a missing tensor.
  require(lies_in(matrix_, box) && codes.dtype == DType::kInt32 && codes.rows == box.rows.size() &&
              codes.cols == code_columns(WeightFormat::kMxfp4, box.cols.size()),
          "the codes fit a box of the matrix");
  const Range blocks = blocks_of(box.cols);
  const Range cols = blocks.scaled(kMxfp4Block);
  const int64_t row_bytes = codes.cols * size_of(codes.dtype);
  std::vector<uint8_t> indices(cols.size() + kMxfp4Block);
  uint8_t* const first = &indices[box.cols.begin - cols.begin];
  for_each_band({box.rows, cols}, DType::kFp32, [&](const Box& band, const Tensor& values) {
    source.read(matrix_, band, values);
    for (int64_t row = band.rows.begin; row < band.rows.end; ++row) {
      const auto* in = values.row<const float>(row - band.rows.begin);
      for (int64_t i = 0; i < blocks.size(); ++i) {
        block_scales_[row * blocks_in_row_ + blocks.begin + i] =
            quantize_block(in + i * kMxfp4Block, &indices[i * kMxfp4Block]);
      }
      std::fill(first + box.cols.size(), first + 2 * row_bytes, 0);
      auto* const bytes = codes.row<uint8_t>(row - box.rows.begin);
      for (int64_t i = 0; i < row_bytes; ++i) bytes[i] = static_cast<uint8_t>(first[2 * i] << 4 | first[2 * i + 1]);
    }
  });
}

void Mxfp4Quantizer::scales_of(const Box& box, const Tensor& scales) const {
  if (box.size() == 0) return;
  require(lies_in(matrix_, box) && scales.dtype == DType::kInt32 && scales.rows == box.rows.size() &&
              scales.cols >= mxfp4_scale_columns(box.cols),
          "the scales fit a box of the matrix");
  const Range blocks = blocks_of(box.cols);
  for (int64_t row = 0; row < scales.rows; ++row) {
    auto* const bytes = scales.row<uint8_t>(row);
    std::fill_n(bytes, scales.cols * kScalesInWord, 0);
    const float* own = &block_scales_[(box.rows.begin + row) * blocks_in_row_ + blocks.begin];
    for (int64_t i = 0; i < blocks.size(); ++i) bytes[i] = static_cast<uint8_t>(exponent_bits(own[i]));
  }
}

void Mxfp4Quantizer::dequantize(const Tensor& out, Range rows, const Tensor& codes) const {
  for (int64_t row = 0; row < rows.size(); ++row) {
    const float* scales = &block_scales_[(rows.begin + row) * blocks_in_row_];
    const auto* bytes = codes.row<const uint8_t>(row);
    auto* const values = out.row<float>(row);
    for (int64_t col = 0; col < out.cols; ++col)
      values[col] = kMxfp4Codes[(bytes[col / 2] >> (col % 2 == 0 ? 4 : 0)) & 15] * scales[col / kMxfp4Block];
  }
}

}  // namespace preftune::inline tensor
