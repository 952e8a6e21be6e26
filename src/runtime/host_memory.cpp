#include "runtime/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "base/ascii.h"

namespace preftune::runtime {

int64_t host_memory_bytes(const std::filesystem::path& root) {
  int64_t bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  // A line is "number:controllers:/group". Version 2 of control groups has one line, which names no controllers.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    std::string_view rest = line;
    take_until(rest, ':');
    const std::string_view controllers = take_until(rest, ':');
    if (!controllers.empty() && controllers != "memory") continue;
    const std::filesystem::path top = root / "sys/fs/cgroup" / controllers;
    const char* file = controllers.empty() ? "memory.max" : "memory.limit_in_bytes";
    // Slurm and containers set the limit on this process's group or on one above it. Without one it may read "max".
    for (auto group = std::filesystem::path(rest).relative_path();; group = group.parent_path()) {
      if (int64_t limit = 0; std::ifstream(top / group / file) >> limit) bytes = std::min(bytes, limit);
      if (group.empty()) break;
    }
  }
  return bytes;
}

int64_t available_host_bytes() {
  std::ifstream figures("/proc/meminfo");
  for (std::string word; figures >> word;) {
    if (int64_t kibibytes = 0; word == "MemAvailable:" && figures >> kibibytes) return kibibytes << 10;
  }
  return host_memory_bytes();
}

}  // namespace preftune::runtime
