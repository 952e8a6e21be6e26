// The outermost handler of a program.
#pragma once

#include <csignal>
#include <cstdio>
#include <exception>

#include "base/error.h"
#include "base/printable.h"

namespace preftune::cli {

// Returns what `program` does. If it throws, prints the error and returns that error's status.
template <class Program>
int exit_status_after(const Program& program) noexcept {
  // A file that outgrows its limit is then a failed write, which we report, and not a silent death.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  try {
    return program();
  } catch (const std::exception& failure) {
    static_cast<void>(std::fprintf(stderr, "error: %s\n", printable(failure.what()).c_str()));
    return exit_status_of(failure);
  }
}

}  // namespace preftune::cli
