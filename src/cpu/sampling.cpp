#include "base/error.h"
#include "cpu/kernels.h"

namespace preftune::cpu {

void run(Workers&, const op::LogitDraw&) { require(false, "LogitDraw exists"); }
void run(Workers&, const op::LogitTally&) { require(false, "LogitTally exists"); }

}  // namespace preftune::cpu
