#include "base/error.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

void run(const op::QuantisedMatmul&, const Context&) { require(false, "QuantisedMatmul exists"); }

}  // namespace preftune::cuda
