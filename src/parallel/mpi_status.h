// Turns MPI's status codes, of calls and of requests, into errors.
#pragma once

#include <mpi.h>

#include <array>

#include "base/error.h"

namespace preftune::parallel {

inline void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error("{} failed: {}", call, text.data());
}

// A request that is done becomes MPI_REQUEST_NULL, which counts as done too.
inline bool request_is_done(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

}  // namespace preftune::parallel
