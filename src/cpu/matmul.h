// Matrix products, by oneDNN except where few_rows.h or packed_product.h is faster. Operands of a 16-bit type that the
// CPU cannot multiply are widened, a block at a time.
#pragma once

#include <memory>

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

class Primitives;

class Multiplier {
 public:
  explicit Multiplier(Workers& workers);
  ~Multiplier();

  void run(const op::Matmul& op);
  bool has_units_for(DType dtype) const;
  double measure_flops(DType dtype);

  Workers& workers() { return workers_; }
  // Memory for a factor that the caller expands. Products leave it alone, and it lasts until the next call.
  Tensor spare_factor(DType dtype, int64_t rows, int64_t cols) {
    return Tensor::dense(factor_.take<std::byte>(rows * cols * size_of(dtype)), dtype, rows, cols);
  }

 private:
  void multiply(const op::Matmul& op);  // Without the bias.
  void run_widened(const op::Matmul& op);

  Workers& workers_;
  Scratch factor_;
  std::unique_ptr<Primitives> primitives_;
};

}  // namespace preftune::cpu
