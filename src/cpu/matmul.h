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

 private:
  void run_widened(const op::Matmul& op);

  Workers& workers_;
  std::unique_ptr<Primitives> primitives_;
};

}  // namespace preftune::cpu
