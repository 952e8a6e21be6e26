#include "hf/fp8.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "tensor/boxes.h"

namespace preftune::hf {
namespace {

// A sign, four bits of exponent with a bias of 7, and three of mantissa. It has no infinity.
const std::array<float, 256>& e4m3_values() {
  static const auto values = [] {
    std::array<float, 256> table{};
    for (int bits = 0; bits < 128; ++bits) {
      const int exponent = bits >> 3;
      const auto mantissa = static_cast<float>(bits & 7);
      table[bits] = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
      if (bits == 127) table[bits] = std::numeric_limits<float>::quiet_NaN();
      table[128 + bits] = -table[bits];
    }
    return table;
  }();
  return values;
}

bool scales_fit(const StoredTensor& matrix, const StoredTensor& scales) {
  if (matrix.shape.size() < 2 || matrix.elements == 0 || matrix.bytes.size() != matrix.elements ||
      !matrix.strides.empty() || !scales.dtype || scales.elements == 0)
    return false;
  if (scales.elements == 1) return true;
  if (matrix.shape.size() > 2 && scales.shape.front() != matrix.shape.front()) return false;
  return matrix.shape.size() <= 3 && std::ranges::equal(matrix.shape, scales.shape, [](int64_t extent, int64_t blocks) {
           return extent % blocks == 0;
         });
}

}  // namespace

int64_t attach_fp8_scales(std::map<std::string, StoredTensor>& tensors) {
  int64_t count = 0;
  for (auto& [name, matrix] : tensors) {
    if (matrix.type != "F8_E4M3") continue;
    const auto scales = tensors.find(name + "_scale_inv");
    if (scales == tensors.end() || !scales_fit(matrix, scales->second)) {
      throw InputError("{}: {} is in FP8, but has no {}_scale_inv that divides it into equal blocks. {}",
                       matrix.file->path().string(), name, name, kSupportedWeights);
    }
    matrix.fp8_scales = std::make_shared<StoredTensor>(scales->second);
    matrix.dtype = DType::kBf16;
    ++count;
  }
  if (count > 0) {
    std::erase_if(tensors, [](const auto& tensor) {
      return tensor.first.ends_with("_scale_inv") || tensor.first.ends_with("activation_scale");
    });
  }
  return count;
}

void read_fp8(const StoredTensor& matrix, const Box& box, const Tensor& to) {
  const TensorInfo grid{"the scales", matrix.fp8_scales->shape};
  const int64_t cols = matrix.shape.back();
  const int64_t block_rows = matrix.elements / cols / grid.rows();
  const int64_t block_cols = cols / grid.cols();
  const Range blocks{box.rows.begin / block_rows, ceil_div(box.rows.end, block_rows)};
  std::vector<float> scales(blocks.size() * grid.cols());
  matrix.fp8_scales->read(grid, {blocks, {0, grid.cols()}}, view_of(scales).reshaped(blocks.size(), grid.cols()));
  const std::array<float, 256>& values = e4m3_values();
  const int64_t width = box.cols.size();
  const int64_t rows_per_read = width == cols ? box.rows.size() : 1;
  std::vector<uint8_t> codes;
  for (int64_t row = 0; row < box.rows.size(); ++row) {
    const int64_t first = (box.rows.begin + row) * cols + box.cols.begin;
    if (row % rows_per_read == 0) codes = matrix.read_bytes({first, first + rows_per_read * width});
    const uint8_t* in = &codes[row % rows_per_read * width];
    const float* row_scales = &scales[((box.rows.begin + row) / block_rows - blocks.begin) * grid.cols()];
    auto* out = to.row<uint16_t>(row);
    for (int64_t i = 0, block = box.cols.begin / block_cols; i < width; ++block) {
      for (const int64_t end = std::min(width, (block + 1) * block_cols - box.cols.begin); i < end; ++i)
        out[i] = float_to_bf16(values[in[i]] * row_scales[block]);
    }
  }
}

}  // namespace preftune::hf
