// "~" in a path that no shell has seen: one in a recipe, in a variable, or after "--key=".
#pragma once

#include <string>
#include <string_view>

namespace preftune::inline base {

// Replaces a leading "~" or "~user" by that home folder. As in a shell, the name of no user stays as it is. Throws
// InputError if the program's own user has no home.
std::string expand_home(std::string_view path);

}  // namespace preftune::inline base
