// Uploads and downloads, which on a CPU are copies between two tensors that do not overlap.
#pragma once

#include "cpu/workers.h"

namespace preftune::cpu {

void transfer(Workers& workers, const Tensor& to, const Tensor& from);

}  // namespace preftune::cpu
