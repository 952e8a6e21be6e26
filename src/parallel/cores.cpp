#include "parallel/cores.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <vector>

namespace preftune::parallel {
namespace {

// In cores. The file reads "max 100000" where there is no quota.
double cpu_quota() {
  double allowed = 0;
  double period = 0;
  std::ifstream file("/sys/fs/cgroup/cpu.max");
  return file >> allowed >> period ? allowed / period : std::numeric_limits<double>::infinity();
}

}  // namespace

Cores cores_of_this_rank(const Communicator& node) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) CPU_ZERO(&allowed);
  std::vector<double> ranks_on_core(CPU_SETSIZE);
  for (int core = 0; core < CPU_SETSIZE; ++core) ranks_on_core[core] = CPU_ISSET(core, &allowed) ? 1 : 0;
  node.sum(std::span(ranks_on_core));

  Cores cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    cores.allowed.push_back(core);
    cores.share += 1 / ranks_on_core[core];
  }
  cores.share = std::min(cores.share, cpu_quota() / node.size());
  return cores;
}

int threads_for_this_rank(const Communicator& node) {
  const double share = cores_of_this_rank(node).share;
  if (const char* setting = std::getenv("OMP_NUM_THREADS")) {
    if (const long threads = std::strtol(setting, nullptr, 10); threads > 0) return static_cast<int>(threads);
  }
  return std::max(1, static_cast<int>(share + 1e-6));
}

}  // namespace preftune::parallel
