// The host's checks on a kernel's operands. They keep the formatting library out of nvcc's way.
#pragma once

#include <initializer_list>

#include "tensor/tensor.h"

namespace preftune::cuda {

// The 16-bit elements in 16 bytes, which a kernel on tensor cores moves at a time.
inline constexpr int kChunk = 8;

// These throw Error. An empty tensor, which is an argument left out, always passes.
void expect_type(const Tensor& tensor, DType dtype);
void expect_shape(const Tensor& like, std::initializer_list<Tensor> tensors);
void expect_scratch(int64_t bytes);                         // They fit into Context::scratch.
void expect_chunks(std::initializer_list<Tensor> tensors);  // Their rows are whole, aligned chunks.

// Whether, in each tensor, every row starts where `width` elements can be moved in whole vector accesses.
bool rows_aligned(int width, std::initializer_list<Tensor> tensors);

}  // namespace preftune::cuda
