// AdamW's arithmetic, for the operations on moments of any width.
#pragma once

#include "backend/operations.h"

namespace preftune::cpu {

// These columns of the update, on the calling thread.
void run_adamw(const op::AdamW& op, Range cols);

}  // namespace preftune::cpu
