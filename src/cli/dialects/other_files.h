// Files that look like a recipe but are none that we read. Naming the kind helps more than a list of unknown keys.
#pragma once

#include <filesystem>

#include "cli/option_table.h"
#include "cli/yaml_value.h"

namespace preftune::cli {

// Throws InputError unless `document` is empty, or may be one recipe in a known dialect.
void refuse_other_files(Command command, const std::filesystem::path& file, const YamlValue& document);

}  // namespace preftune::cli
