// The kernels that attention.cpp chooses between. The gradient takes two passes, one over queries and one over keys,
// so that each sum belongs to one block. The first leaves each row's sum of out * out_gradient in the scratch tensor.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/operations.h"
#include "cuda/attention.h"

namespace preftune::cuda {

// Positions stay below this, so it serves as the window where there is none, and their sum is still an int.
inline constexpr int kMaxAttentionPositions = 1 << 30;

// The flash kernels' tiles for a head above 256 need so much shared memory, which every GPU after Turing has.
inline constexpr int kSharedBytesAfterTuring = 99 << 10;

void plain_attention_forward(const op::AttentionForward& forward, cudaStream_t stream);
void plain_attention_backward(const op::AttentionBackward& backward, cudaStream_t stream);

void plain_decode(const op::AttentionForward& forward, const Context& context);

// A block of flash_decode has so many query heads, which must be at least one group.
inline constexpr int kDecodeRows = 64;
void flash_decode(const op::AttentionForward& forward, const AttentionLimits& limits, const Context& context);

void flash_forward(const op::AttentionForward& forward, const AttentionLimits& limits, cudaStream_t stream);
void flash_query_gradient(const op::AttentionBackward& backward, const AttentionLimits& limits, cudaStream_t stream);
void flash_key_gradient(const op::AttentionBackward& backward, const AttentionLimits& limits, cudaStream_t stream);

}  // namespace preftune::cuda
