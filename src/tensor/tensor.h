// A non-owning view of a row-major matrix, in host or device memory. A vector is one row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/range.h"
#include "tensor/dtype.h"

namespace preftune::inline tensor {

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFp32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row's start to the next.
  // Columns after the last that belong to nobody. Whoever reads the tensor may use them until it returns.
  int64_t spare_cols = 0;

  static Tensor dense(void* data, DType dtype, int64_t rows, int64_t cols) { return {data, dtype, rows, cols, cols}; }

  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }
  // An optional argument is left out by passing an empty tensor.
  bool empty() const { return size() == 0; }
  bool contiguous() const { return rows <= 1 || stride == cols; }

  void* address(int64_t row, int64_t col = 0) const {
    return static_cast<std::byte*>(data) + (row * stride + col) * size_of(dtype);
  }
  template <class T>
  T* row(int64_t index = 0) const {
    return static_cast<T*>(address(index));
  }

  Tensor slice_rows(Range range) const;
  Tensor slice_cols(Range range) const;
  Tensor widened(int64_t count) const;                        // By some of its spare columns.
  Tensor reshaped(int64_t new_rows, int64_t new_cols) const;  // Of a contiguous tensor.
  Tensor flat() const { return reshaped(1, size()); }
};

// Host values as a vector. A view does not track constness: who passes constant values must only read through it.
Tensor view_of(std::span<const float> values);
Tensor view_of(std::span<const int32_t> values);

// Copies between host tensors of one shape, converting between floating-point types.
void convert_on_host(const Tensor& to, const Tensor& from);

}  // namespace preftune::inline tensor
