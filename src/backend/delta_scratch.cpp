#include "backend/delta_scratch.h"

#include <algorithm>
#include <utility>

namespace preftune::op {

DeltaScratch::DeltaScratch(const DeltaRule& rule, bool backward) {
  if (rule.v.empty()) return;
  const auto take = [&](int64_t elements, DType dtype) {
    constexpr int64_t kAlignment = 256;
    return std::exchange(size, size + round_up(elements * size_of(dtype), kAlignment) / size_of(DType::kFp32));
  };
  const DType type = rule.v.dtype;
  const int64_t chunks = rule.chunks();
  const int64_t tokens = chunks * DeltaRule::kChunk;
  const int64_t segments = std::ssize(rule.sequences.segments);
  chunk_rows = take(2 * chunks, DType::kInt32);
  first_chunks = take(segments, DType::kInt32);
  gates = take(tokens * rule.value_heads() * kGateFloats, DType::kFp32);
  q = take(tokens * rule.q.cols, type);
  k = take(tokens * rule.k.cols, type);
  inverses = take(tokens * rule.value_heads() * DeltaRule::kChunk, type);
  updates = take(tokens * rule.v.cols, type);
  states = take(chunks * rule.state_size(), type);
  carries = take(has_followers(rule.sequences) ? segments * rule.state_size() : 0, DType::kFp32);
  if (!backward) return;
  out_gradients = take(tokens * rule.v.cols, type);
  update_gradients = take(tokens * rule.v.cols, type);
  state_gradients = take(chunks * rule.state_size(), type);
  sums = take(chunks * 2 * rule.value_heads(), DType::kFp32);
  gains = take(rule.key_heads(), DType::kFp32);
}

bool has_followers(const Sequences& sequences) {
  return sequences.cache_rows.empty() &&
         std::ranges::any_of(sequences.segments, [](const Segment& segment) { return segment.followers > 0; });
}

}  // namespace preftune::op
