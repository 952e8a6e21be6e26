// The paths that a shell's pattern names.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace preftune::inline base {

// Sorted, and empty if nothing matches.
std::vector<std::filesystem::path> paths_matching(const std::string& pattern);

}  // namespace preftune::inline base
