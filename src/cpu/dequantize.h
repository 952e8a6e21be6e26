// Expanding quantised weights within another operation's threads.
#pragma once

#include "backend/operations.h"

namespace preftune::cpu {

// Writes `rows` of the weight to `out`, on the calling thread.
void dequantize_rows(const Tensor& out, const op::QuantisedMatrix& weight, Range rows);

}  // namespace preftune::cpu
