#include "backend/backend.h"

#include "base/error.h"

namespace preftune::inline backend {

void Backend::refuse_gpu_operation() { require(false, "only a GPU is given the fused operations of LoRA"); }

}  // namespace preftune::inline backend
