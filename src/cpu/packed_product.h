// Large bf16 products on CPUs whose vector units multiply pairs of values. oneDNN rearranges pieces of a factor again
// and again there, most of all for a weight's gradient. Here each factor is packed once, and then read in sequence.
#pragma once

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

// Whether this CPU has the units, and the product is large enough to repay the packing.
bool suits_packing(const op::Matmul& op);

// The result does not depend on the number of threads.
void multiply_by_packing(Workers& workers, const op::Matmul& op);

}  // namespace preftune::cpu
