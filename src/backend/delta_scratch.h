// How the GPU's kernels divide the scratch of a gated delta rule. The planner needs its size on any host.
#pragma once

#include <cstdint>

#include "backend/delta_operations.h"

namespace preftune::op {

// Where each part starts, in floats. A part with [chunks] has whole chunks, in which missing tokens are zeros.
struct DeltaScratch {
  static constexpr int kGateFloats = 8;

  DeltaScratch(const DeltaRule& rule, bool backward);

  int64_t chunk_rows = 0;    // int32 [chunks][2]: the first row and the number of rows
  int64_t first_chunks = 0;  // int32 [segments]
  int64_t gates = 0;         // fp32 [chunks][value heads][kChunk][kGateFloats]
  int64_t q = 0;             // T [chunks][key heads][kChunk][key_size]
  int64_t k = 0;             // Likewise.
  int64_t inverses = 0;      // T [chunks][value heads][kChunk][kChunk]
  int64_t updates = 0;       // T [chunks][value heads][kChunk][value_size]
  int64_t states = 0;        // T [chunks][state_size()]
  int64_t carries = 0;       // fp32 [segments][state_size()], if a segment starts from another's state

  // The backward pass alone has these.
  int64_t out_gradients = 0;     // Like `updates`.
  int64_t update_gradients = 0;  // Likewise.
  int64_t state_gradients = 0;   // Like `states`.
  int64_t sums = 0;              // fp32 [chunks][2][value heads]
  int64_t gains = 0;             // fp32 [key heads]

  int64_t size = 0;
};

// Whether a segment starts from the final state of another.
bool has_followers(const Sequences& sequences);

}  // namespace preftune::op
