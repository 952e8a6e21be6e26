#include "emulator/counts.h"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"

namespace preftune::emulator {
namespace {

struct OpenRange {
  std::string name;
  Counts before;
};
std::vector<OpenRange> open_ranges;

// Without the instructions, since a kernel may run long after the range that launched it.
constexpr std::array<std::pair<const char*, int64_t Counts::*>, 16> kReportedCounts{{
    {"launches", &Counts::launches},
    {"graphs", &Counts::graphs},
    {"launches_beside_collectives", &Counts::launches_beside_collectives},
    {"collectives", &Counts::collectives},
    {"collective_bytes", &Counts::collective_bytes},
    {"heuristic_queries", &Counts::heuristic_queries},
    {"unaligned_products", &Counts::unaligned_products},
    {"products_beside_nccl", &Counts::products_beside_nccl},
    {"capped_communicators", &Counts::capped_communicators},
    {"cudnn_calls", &Counts::cudnn_calls},
    {"captures", &Counts::captures},
    {"allocations", &Counts::allocations},
    {"waits", &Counts::waits},
    {"pauses", &Counts::pauses},
    {"uploaded_bytes", &Counts::uploaded_bytes},
    {"downloaded_bytes", &Counts::downloaded_bytes},
}};

void report_range(const OpenRange& range) {
  static const char* const kFolder = std::getenv("PREFTUNE_EMULATOR_COUNTS");
  if (kFolder == nullptr) return;
  static std::ofstream file(fmt::format("{}/{}.jsonl", kFolder, getpid()));
  file << R"({"range": ")" << range.name << '"';
  for (const auto& [name, count] : kReportedCounts)
    file << fmt::format(R"(, "{}": {})", name, counts().*count - range.before.*count);
  if (!(file << "}\n" << std::flush)) throw Error("PREFTUNE_EMULATOR_COUNTS: cannot write in {}", kFolder);
}

}  // namespace

Counts& counts() {
  static Counts all;
  return all;
}

}  // namespace preftune::emulator

using namespace preftune::emulator;

int nvtxRangePushA(const char* message) {
  open_ranges.push_back({message, counts()});
  return static_cast<int>(open_ranges.size()) - 1;
}

int nvtxRangePop() {
  preftune::require(!open_ranges.empty(), "a range ends after it has begun");
  report_range(open_ranges.back());
  open_ranges.pop_back();
  return static_cast<int>(open_ranges.size());
}
