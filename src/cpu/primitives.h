// All that touches oneDNN: its primitives for products, of which the recently used ones are kept.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "backend/operations.h"
#include "cpu/pages.h"

namespace preftune::cpu {

class Primitives {
 public:
  explicit Primitives(int threads);
  ~Primitives();

  bool has_units_for(DType dtype) const;
  bool has_matrix_units() const { return matrix_units_; }  // AMX, which only oneDNN uses.

  // False, with nothing done, if the factors have 16 bits and oneDNN has no fast code for them. No extent is zero.
  bool try_run(const op::Matmul& op);

 private:
  struct Engine;
  struct Product;
  using Key = std::array<int64_t, 11>;

  Product& find(const op::Matmul& op);

  int threads_;
  std::unique_ptr<Engine> engine_;
  std::map<Key, std::unique_ptr<Product>> products_;
  int64_t calls_ = 0;
  bool bf16_units_ = false;
  bool fp16_units_ = false;
  bool matrix_units_ = false;
  bool prefers_sgemm_ = false;
  Scratch scratchpad_;
  Scratch packed_;
};

}  // namespace preftune::cpu
