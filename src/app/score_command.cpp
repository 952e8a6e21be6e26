#include "app/commands.h"

namespace preftune {

void run_score(const World&, const Options&) {}

}  // namespace preftune
