#include "base/error.h"
#include "cpu/kernels.h"

namespace preftune::cpu {

void run(Workers&, const op::QuantisedMatmul&) { require(false, "QuantisedMatmul exists"); }

}  // namespace preftune::cpu
