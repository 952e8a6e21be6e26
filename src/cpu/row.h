// A run of values of any floating-point type, and the arithmetic on runs that several operations share.
#pragma once

#include <cstdint>

#include "base/range.h"
#include "tensor/tensor.h"

namespace preftune::cpu {

struct Row {
  void* data = nullptr;
  DType dtype = DType::kFp32;
  int64_t size = 0;
};

inline Row row_of(const Tensor& tensor, int64_t row, Range cols) {
  return {tensor.address(row, cols.begin), tensor.dtype, cols.size()};
}
inline Row row_of(const Tensor& tensor, int64_t row) { return row_of(tensor, row, {0, tensor.cols}); }
inline Row row_of(float* values, int64_t size) { return {values, DType::kFp32, size}; }

void scale_row(Row to, Row from, float scale = 1);  // to = scale * from
void add_row(Row to, Row from, float scale = 1);    // to += scale * from

}  // namespace preftune::cpu
