// The lines of --version for MPI and oneDNN, which the merge tool does not link.
#pragma once

#include <string>

namespace preftune::app {

std::string training_libraries();

}  // namespace preftune::app
