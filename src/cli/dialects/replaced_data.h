// What becomes of a recipe's data keys when flags name other data.
#pragma once

#include "cli/dialects/leftovers.h"

namespace preftune::cli {

// Leaves one of dataset_name and datasets. Where a flag replaces the recipe's data, keeps the splits and the mapping
// that suit the new data, and returns true.
bool settle_data(Draft& draft, const WrittenRecipe& recipe);

}  // namespace preftune::cli
