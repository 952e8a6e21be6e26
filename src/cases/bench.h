// Operands that are too large to pass through the host. The device fills them by copying a tile, and compares them
// row by row.
#pragma once

#include <memory>
#include <vector>

#include "cases/operands.h"

namespace preftune::cases {

class HostMatrix {
 public:
  HostMatrix(DType dtype, int64_t rows, int64_t cols) : words_(rows * cols), shape_{dtype, rows, cols} {}

  Tensor view() const {
    return Tensor::dense(const_cast<float*>(words_.data()), shape_.dtype, shape_.rows, shape_.cols);
  }

 private:
  std::vector<float> words_;
  Shape shape_;
};

// Uniform in (-most, most).
HostMatrix random_matrix(const char* name, DType dtype, int64_t rows, int64_t cols, double most = 1);

class Bench {
 public:
  explicit Bench(Backend& backend) : backend_(backend) {}

  // It lasts as long as the bench, and starts so many bytes past a multiple of 256. Throws Error if there is no room.
  Tensor allocate(Shape shape, int64_t least_stride = 0, int64_t misalignment = 0);

  // Covers the matrix with copies of a tile in host memory.
  void repeat(const Tensor& matrix, const Tensor& tile);

  // For each row. One that is not a number counts as infinite.
  std::vector<float> squared_lengths(const Tensor& matrix);
  // The same of spare - other, with which it overwrites `spare`.
  std::vector<float> squared_distances(const Tensor& spare, const Tensor& other);

 private:
  Backend& backend_;
  std::vector<std::shared_ptr<void>> memory_;
  Tensor of_rows_;
};

}  // namespace preftune::cases
