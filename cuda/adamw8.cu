#include "base/error.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

void run(const op::MomentScales&, const Context&) { require(false, "MomentScales exists"); }
void run(const op::AdamW8&, const Context&) { require(false, "AdamW8 exists"); }

}  // namespace preftune::cuda
