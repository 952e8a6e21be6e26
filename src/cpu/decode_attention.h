// Attention where each segment has one query, which would leave most lanes of a query tile empty.
#pragma once

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

void decode_attention(Workers& workers, const op::AttentionForward& op);

// The kernel for many queries, which decode_attention() uses for prompts that several segments share. Here `out` may be
// fp32, and the queries of a segment without keys of its own see all of its prefix.
void attend_in_tiles(Workers& workers, const op::AttentionForward& op);

}  // namespace preftune::cpu
