// What the host has asked of the GPU so far. If PREFTUNE_EMULATOR_COUNTS names a folder, each process also writes there
// a line of JSON for every NVTX range that ends, with the counts inside it.
#pragma once

#include <cstdint>

namespace preftune::emulator {

struct Counts {
  int64_t launches = 0;  // Kernels, products, memsets and whole graphs.
  int64_t collectives = 0;
  int64_t heuristic_queries = 0;
  int64_t allocations = 0;
  int64_t waits = 0;   // For all that is queued on a stream, which then runs dry.
  int64_t pauses = 0;  // For earlier work, while later work keeps the stream busy.
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
  int64_t mma_instructions = 0;  // Of our own kernels, as they run.
};

Counts& counts();

// In a capture it does not count, since its graph will.
void count_launch();

}  // namespace preftune::emulator
