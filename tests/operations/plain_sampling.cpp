#include "base/error.h"
#include "operations/plain.h"

namespace preftune::cases {

void PlainBackend::run(const op::LogitDraw&) { require(false, "LogitDraw exists"); }
void PlainBackend::run(const op::LogitTally&) { require(false, "LogitTally exists"); }

}  // namespace preftune::cases
