// Recipes: YAML files of `key: value` lines.
#pragma once

#include <filesystem>
#include <string>

#include "app/options.h"

namespace preftune {

void read_recipe(const std::filesystem::path& file, Options& options);

// Every option of the command that has a value, as a recipe.
std::string recipe_text(const Options& options);

}  // namespace preftune
