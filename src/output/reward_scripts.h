// The user's own code behind a reward, as part of a run's identity. Each result has a line for every file that is
// found, as hf::kFilesOf describes.
#pragma once

#include <string>
#include <vector>

namespace preftune::output {

// Of the scripts and programs that a shell line runs, directly or through shell scripts, and of the modules that they
// import, unless pip has copied those. Its other files may be its own logs.
std::string scripts_fingerprint(const std::string& command);

// The same for these functions' modules. `python` is the shell line that starts their interpreter.
std::string modules_fingerprint(const std::vector<std::string>& functions, const std::string& python);

}  // namespace preftune::output
