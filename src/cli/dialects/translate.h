// From a recipe's keys and the flags, in any dialect, to our options.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "cli/dialects/draft.h"

namespace preftune::cli {

bool takes_key(Command command, std::string_view key);

// The option that a key is, or is another spelling of. Null for the other keys.
const Option* option_behind(Command command, std::string_view key);

// Throws InputError, with the nearest key of any dialect, unless the command takes this one.
void check_key(Command command, const std::string& key, std::string_view origin);

// `recipe` may be empty. Says what it has inferred, and what is unused. Throws one InputError for all faults.
Options translate(Command command, const std::filesystem::path& recipe, const std::vector<Entry>& flags);

}  // namespace preftune::cli
