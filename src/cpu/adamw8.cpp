#include "base/error.h"
#include "cpu/kernels.h"

namespace preftune::cpu {

void run(Workers&, const op::MomentScales&) { require(false, "MomentScales exists"); }
void run(Workers&, const op::AdamW8&) { require(false, "AdamW8 exists"); }

}  // namespace preftune::cpu
