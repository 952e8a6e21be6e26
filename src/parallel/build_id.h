// Tells builds apart, so that ranks can check that they run the same one.
#pragma once

#include <string>

namespace preftune::parallel {

// The GNU build id of the program or library that holds `address`, or else a hash of its code.
std::string build_id(const void* address);

}  // namespace preftune::parallel
