// The user's own code behind a reward, as part of a run's identity. Each is empty if no such file is found.
#pragma once

#include <string>
#include <vector>

namespace preftune::output {

// Of the scripts that a shell line names, as files or as Python modules, and of the modules beside them that they
// import. Its other files may be its own logs.
std::string scripts_fingerprint(const std::string& command);

// The same for these functions' modules, if they lie under the working directory.
std::string modules_fingerprint(const std::vector<std::string>& functions);

}  // namespace preftune::output
