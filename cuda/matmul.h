// Matrix products through cuBLASLt, summed in fp32 and never in TF32.
#pragma once

#include <memory>

#include "cuda/kernels.h"

namespace preftune::cuda {

class Multiplier {
 public:
  Multiplier();
  ~Multiplier();

  // It plans for so many multiprocessors, or with 0 for all.
  void run(const op::Matmul& op, int multiprocessors, const Context& context);

  // How many products cuBLASLt has refused, which the plain kernel then ran.
  int64_t fallbacks() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace preftune::cuda
