// The options that name files and folders.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "cli/yaml_value.h"

namespace preftune::cli {

using PathChange = std::function<std::string(const std::string&)>;

// The option's value, with `change` applied wherever it may hold a path. Such a place may also hold a hub name, or a
// chat template's name or text.
YamlValue with_paths_changed(std::string_view option, YamlValue value, const PathChange& change);

}  // namespace preftune::cli
