#include "app/training_libraries.h"

#include <mpi.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace preftune::app {
namespace {

// "Open MPI v4.1.4", "MPICH Version: 4.0.2". MPI allows the call before MPI_Init.
std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  require(MPI_Get_library_version(text.data(), &length) == MPI_SUCCESS, "MPI tells its version");
  std::string name = text.data();
  name.resize(std::min(name.find_first_of(",\n"), name.size()));
  std::ranges::replace(name, '\t', ' ');
  return name;
}

}  // namespace

std::string training_libraries() {
  const dnnl_version_t* dnnl = dnnl_version();
  return fmt::format("MPI: {}\noneDNN: {}.{}.{}\n", mpi_version(), dnnl->major, dnnl->minor, dnnl->patch);
}

}  // namespace preftune::app
