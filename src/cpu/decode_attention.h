// Attention where each segment has one query, which would leave most lanes of a query tile empty.
#pragma once

#include "backend/operations.h"
#include "cpu/workers.h"

namespace preftune::cpu {

void decode_attention(Workers& workers, const op::AttentionForward& op);

}  // namespace preftune::cpu
