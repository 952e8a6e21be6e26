// The options that name files and folders, in which "~" is the home folder.
#pragma once

#include <string_view>

#include "cli/yaml_value.h"

namespace preftune::cli {

// The option's value with "~" replaced in each path that it holds.
YamlValue with_home_expanded(std::string_view option, YamlValue value);

}  // namespace preftune::cli
