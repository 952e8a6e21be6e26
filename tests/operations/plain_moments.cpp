#include "base/error.h"
#include "operations/plain.h"

namespace preftune::cases {

void PlainBackend::run(const op::MomentScales&) { require(false, "MomentScales exists"); }
void PlainBackend::run(const op::AdamW8&) { require(false, "AdamW8 exists"); }

}  // namespace preftune::cases
