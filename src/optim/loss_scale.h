// fp16's gradients would underflow, so the loss is multiplied by as large a power of two as they allow. The scale
// follows from the global gradient norm alone, and so is the same on every rank.
#pragma once

#include <cstdint>

#include "tensor/dtype.h"

namespace preftune::optim {

struct LossScale {
  static constexpr double kFirst = 0x1p16;
  static constexpr double kLowest = 0x1p-8;
  static constexpr double kHighest = 0x1p24;
  static constexpr int64_t kUpdatesBeforeDoubling = 500;

  explicit LossScale(DType compute_type) : dynamic(compute_type == DType::kFp16), value(dynamic ? kFirst : 1) {}

  // After an overflow. False if another try cannot help.
  bool lower() {
    if (!dynamic || value <= kLowest) return false;
    value /= 2;
    clean_updates = 0;
    return true;
  }

  void count_update() {
    if (!dynamic || ++clean_updates < kUpdatesBeforeDoubling) return;
    if (value < kHighest) value *= 2;
    clean_updates = 0;
  }

  bool dynamic;
  double value;
  int64_t clean_updates = 0;
};

}  // namespace preftune::optim
