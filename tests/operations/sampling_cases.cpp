#include "operations/table.h"

namespace preftune::cases {

void add_sampling_cases(const Table&) {}

}  // namespace preftune::cases
