// Expanding NF4 within another operation's threads.
#pragma once

#include "backend/operations.h"

namespace preftune::cpu {

// Writes `rows` of the weight to `out`, on the calling thread. The weight's own `out` is not used.
void dequantize_rows(const Tensor& out, const op::Dequantize& weight, Range rows);

}  // namespace preftune::cpu
