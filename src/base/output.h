// A command's results, on standard output.
#pragma once

#include <cstdio>
#include <string_view>

#include "base/error.h"
#include "base/files.h"
#include "base/printable.h"

namespace preftune::inline base {

// Flushes, so that a program at the other end of a pipe sees each result at once.
inline void print_verbatim(std::string_view text, std::string_view end = "\n") {
  const auto put = [](std::string_view part) {
    return std::fwrite(part.data(), 1, part.size(), stdout) == part.size();
  };
  if (!put(text) || !put(end) || std::fflush(stdout) != 0) {
    throw Error("standard output cannot be written ({}).", last_system_error());
  }
}

// With control characters escaped, since even a pipe may end at a terminal, as under mpirun.
inline void print_result(std::string_view text, std::string_view end = "\n") { print_verbatim(printable(text), end); }

}  // namespace preftune::inline base
