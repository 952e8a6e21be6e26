#include "backend/delta_operations.h"

namespace preftune::op {

int64_t DeltaRule::chunks() const {
  int64_t count = 0;
  for (const Segment& segment : sequences.segments) count += ceil_div(segment.query_count, kChunk);
  return count;
}

int64_t DeltaRule::forward_scratch() const { return 0; }

// The state at the start of each chunk, and two sums for each chunk and head.
int64_t DeltaRule::backward_scratch() const { return chunks() * (state_size() + 2 * value_heads()); }

}  // namespace preftune::op
