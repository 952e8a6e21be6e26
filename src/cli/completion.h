// The option table, for bash.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "cli/option_table.h"

namespace preftune::cli {

// A script that completes both programs' commands, flags and values. `other_words` are the first arguments that take
// no options, with spaces between.
std::string bash_completion(std::span<const std::pair<std::string_view, Command>> commands,
                            std::string_view other_words);

}  // namespace preftune::cli
