#include "cuda/operands.h"

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

void expect_type(const Tensor& tensor, DType dtype) {
  require(tensor.empty() || tensor.dtype == dtype, "a tensor has the type that its operation takes");
}

void expect_shape(const Tensor& like, std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    require(tensor.empty() || (tensor.rows == like.rows && tensor.cols == like.cols), "the operands have one shape");
  }
}

void expect_scratch(int64_t bytes) { require(bytes <= kScratchBytes, "an operation fits into the scratch memory"); }

void expect_chunks(std::initializer_list<Tensor> tensors) {
  require(rows_aligned(kChunk, tensors) &&
              std::ranges::all_of(tensors, [](const Tensor& tensor) { return tensor.cols % kChunk == 0; }),
          "the operands' rows are whole chunks, aligned to 16 bytes");
}

bool rows_aligned(int width, std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [&](const Tensor& tensor) {
    const int64_t access = std::min<int64_t>(16, width * size_of(tensor.dtype));
    return tensor.empty() || (reinterpret_cast<uintptr_t>(tensor.data) % access == 0 &&
                              (tensor.rows == 1 || tensor.stride * size_of(tensor.dtype) % access == 0));
  });
}

}  // namespace preftune::cuda
