// The traces of all ranks as one file in Chrome's trace event format, with a process for each rank.
#pragma once

#include <filesystem>

#include "parallel/world.h"

namespace preftune::report {

// Collective. `start` is when this rank's trace began. The first rank takes the others' events one rank at a time.
// Returns, on that rank, what went wrong with the file, or nothing.
std::string write_chrome_trace(const parallel::World& world, const Timers::Trace& trace, double start,
                               const std::filesystem::path& file);

}  // namespace preftune::report
