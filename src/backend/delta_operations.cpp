#include "backend/delta_operations.h"

#include "backend/delta_scratch.h"

namespace preftune::op {

int64_t DeltaRule::chunks() const {
  int64_t count = 0;
  for (const Segment& segment : sequences.segments) count += ceil_div(segment.query_count, kChunk);
  return count;
}

// A decode step works in the cache.
int64_t DeltaRule::forward_scratch() const {
  return decodes() && !sequences.cache_rows.empty() ? 0 : DeltaScratch(*this, false).size;
}

// The CPU needs less: the state at the start of each chunk in fp32, and two sums for each chunk and head.
int64_t DeltaRule::backward_scratch() const { return DeltaScratch(*this, true).size; }

}  // namespace preftune::op
