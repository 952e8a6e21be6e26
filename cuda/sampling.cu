#include "base/error.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

void run(const op::LogitDraw&, const Context&) { require(false, "LogitDraw exists"); }
void run(const op::LogitTally&, const Context&) { require(false, "LogitTally exists"); }

}  // namespace preftune::cuda
