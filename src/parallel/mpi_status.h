// Turns MPI's status codes into errors.
#pragma once

#include <mpi.h>

#include <array>

#include "base/error.h"

namespace preftune {

inline void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error("{} failed: {}", call, text.data());
}

}  // namespace preftune
