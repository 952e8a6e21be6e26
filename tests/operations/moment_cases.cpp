#include "operations/table.h"

namespace preftune::cases {

void add_moment_cases(const Table&) {}

}  // namespace preftune::cases
