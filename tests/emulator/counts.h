// What the host has asked of the GPU so far. If PREFTUNE_EMULATOR_COUNTS names a folder, each process also writes there
// a line of JSON for every NVTX range that ends, with the counts inside it.
#pragma once

#include <cstdint>

namespace preftune::emulator {

struct Counts {
  int64_t launches = 0;                     // Kernels, products, memsets, copies inside the GPU, and whole graphs.
  int64_t graphs = 0;                       // Of those.
  int64_t launches_beside_collectives = 0;  // Those that need not wait for a collective that was started before them.
  int64_t collectives = 0;
  int64_t collective_bytes = 0;  // Of the larger buffer of each.
  int64_t heuristic_queries = 0;
  int64_t unaligned_products = 0;    // Those that miss cuBLAS's conditions for the full speed of tensor cores.
  int64_t products_beside_nccl = 0;  // Those that are planned for only some of the multiprocessors.
  int64_t capped_communicators = 0;  // Those that were made with a limit on their blocks.
  int64_t cudnn_calls = 0;
  int64_t captures = 0;  // Of graphs.
  int64_t allocations = 0;
  int64_t waits = 0;   // For all that is queued on a stream, which then runs dry.
  int64_t pauses = 0;  // For earlier work, while later work keeps the stream busy.
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
  int64_t mma_instructions = 0;   // Of our own kernels, as they run.
  int64_t mma_beside_copies = 0;  // Those that run while their block's next tile is on its way.
};

Counts& counts();

}  // namespace preftune::emulator
