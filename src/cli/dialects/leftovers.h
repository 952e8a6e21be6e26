// Keys of a recipe that have lost their object: a flag has replaced what they were about, or they were idle in the
// trainer that the recipe was written for. They are taken out, with a note, where we would else refuse them.
#pragma once

#include <filesystem>

#include "cli/dialects/draft.h"

namespace preftune::cli {

struct WrittenRecipe {
  YamlValue keys;           // As they stand in the file.
  bool is_foreign = false;  // It has another trainer's keys, or only implies its objective.
  bool is_marked = false;   // It is in a dialect that has markers.
};

void settle_leftovers(Draft& draft, const WrittenRecipe& recipe);

}  // namespace preftune::cli
