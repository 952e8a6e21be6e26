// The objective of a recipe that does not name one.
#pragma once

#include <filesystem>

#include "cli/dialects/draft.h"

namespace preftune::cli {

// Goes by the keys, then by the names of the recipe and of its outputs, and notes the reason. Leaves the objective
// unset unless one alone fits. `marked` may be null.
void infer_objective(Draft& draft, const std::filesystem::path& file, const YamlValue& recipe, const Dialect* marked);

}  // namespace preftune::cli
