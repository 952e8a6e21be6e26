#include "tensor/tensor.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace preftune::inline tensor {
namespace {

void widen_row(float* to, const Tensor& from, int64_t row) {
  const auto* bits = from.row<const uint16_t>(row);
  if (from.dtype == DType::kBf16) {
    std::transform(bits, bits + from.cols, to, bf16_to_float);
  } else {
    std::transform(bits, bits + from.cols, to, fp16_to_float);
  }
}

void narrow_row(const Tensor& to, int64_t row, const float* from) {
  if (to.dtype == DType::kBf16) {
    std::transform(from, from + to.cols, to.row<uint16_t>(row), float_to_bf16);
  } else {
    std::transform(from, from + to.cols, to.row<uint16_t>(row), float_to_fp16);
  }
}

}  // namespace

Tensor Tensor::slice_rows(Range range) const {
  require(0 <= range.begin && range.begin <= range.end && range.end <= rows, "the rows lie inside the tensor");
  return {address(range.begin), dtype, range.size(), cols, stride, spare_cols};
}

Tensor Tensor::slice_cols(Range range) const {
  require(0 <= range.begin && range.begin <= range.end && range.end <= cols, "the columns lie inside the tensor");
  return {address(0, range.begin), dtype, rows, range.size(), stride, range.end == cols ? spare_cols : 0};
}

Tensor Tensor::widened(int64_t count) const {
  require(0 <= count && count <= spare_cols, "the tensor has so many spare columns");
  return {data, dtype, rows, cols + count, stride, spare_cols - count};
}

Tensor Tensor::reshaped(int64_t new_rows, int64_t new_cols) const {
  require((contiguous() || empty()) && new_rows * new_cols == size(), "a reshaped tensor is contiguous, and as large");
  return dense(data, dtype, new_rows, new_cols);
}

Tensor view_of(std::span<const float> values) {
  return Tensor::dense(const_cast<float*>(values.data()), DType::kFp32, 1, std::ssize(values));
}

Tensor view_of(std::span<const int32_t> values) {
  return Tensor::dense(const_cast<int32_t*>(values.data()), DType::kInt32, 1, std::ssize(values));
}

void convert_on_host(const Tensor& to, const Tensor& from) {
  require(to.rows == from.rows && to.cols == from.cols, "both sides of a copy have one shape");
  require((to.dtype == DType::kInt32) == (from.dtype == DType::kInt32), "integers are not converted");
  if (to.empty()) return;
  std::vector<float> wide;
  for (int64_t row = 0; row < to.rows; ++row) {
    if (to.dtype == from.dtype) {
      std::memcpy(to.address(row), from.address(row), to.cols * size_of(to.dtype));
    } else if (to.dtype == DType::kFp32) {
      widen_row(to.row<float>(row), from, row);
    } else if (from.dtype == DType::kFp32) {
      narrow_row(to, row, from.row<float>(row));
    } else {
      wide.resize(to.cols);
      widen_row(wide.data(), from, row);
      narrow_row(to, row, wide.data());
    }
  }
}

}  // namespace preftune::inline tensor
