// Decides whether a job's attention runs in cuDNN.
#pragma once

#include <functional>

#include "backend/any_operation.h"
#include "runtime/runtime.h"

namespace preftune::runtime {

// Collective. Turns cuDNN on for the passes of the dry run that it takes, if it loads and passes its trials on every
// rank, and then adds it to the machine's libraries. A wrong result is a warning, since our own kernels remain.
// `dry_run` is as in check_gpu(), which must have passed.
void adopt_vendor_attention(Runtime& runtime, const std::function<void(const OperationObserver&)>& dry_run,
                            int64_t longest_text, bool plan_has_room);

}  // namespace preftune::runtime
