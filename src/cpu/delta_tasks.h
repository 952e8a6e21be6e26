// How the gated delta rule is cut into tasks, and the scalar arithmetic of its gates.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/delta_operations.h"

namespace preftune::cpu {

// One key head, with its value heads, over a segment and its followers.
struct DeltaTask {
  Range segments;
  int64_t key_head = 0;
  int64_t first_chunk = 0;  // Among the chunks of all segments.
};

// The longest come first.
std::vector<DeltaTask> delta_tasks(const op::DeltaRule& rule);

// The floats that a task may take: two sets of its value heads' states, and tiles of a chunk.
inline int64_t delta_task_room(const op::DeltaRule& rule) {
  constexpr int64_t kTiles = 32;
  return 2 * rule.state_size() / rule.key_heads() +
         kTiles * op::DeltaRule::kChunk * (op::DeltaRule::kMostSize + op::DeltaRule::kSizeStep);
}

// What decays further counts as zero, since products of such numbers would be subnormal, which is slow on many CPUs.
constexpr float kLeastDecay = 0x1p-40F;

inline float flushed(float decay) { return decay < kLeastDecay ? 0 : decay; }

// Of one token and one value head.
struct DeltaGates {
  DeltaGates() = default;
  DeltaGates(const op::DeltaRule& rule, int64_t row, int64_t head);

  float decay = 1;
  float log_decay = 0;
  float log_decay_slope = 0;  // With respect to a.
  float beta = 0;
  float beta_slope = 0;
};

}  // namespace preftune::cpu
