// How much of this host's memory a job may use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace preftune::runtime {

// All that a node's processes may use, within the limits of their control group. `root` holds proc/ and sys/.
int64_t host_memory_bytes(const std::filesystem::path& root = "/");

// What the system could give now without swapping.
int64_t available_host_bytes();

}  // namespace preftune::runtime
