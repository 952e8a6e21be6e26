// What --version prints. It needs no GPU, driver or launcher.
#pragma once

#include <string>
#include <string_view>

namespace preftune::version {

// "preftune 0.1.0", and then lines of "name: value". `more_libraries` are lines of the same form.
std::string version_report(std::string_view more_libraries = "");

}  // namespace preftune::version
