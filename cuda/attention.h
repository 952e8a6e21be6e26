// Attention on the GPU. bf16 and fp16 run on tensor cores where the head size is a multiple of 8 and all rows are
// aligned to 16 bytes. All else runs in plain tiled kernels: fp32, and on Turing also bf16 and heads above
// 256. A decode step has kernels of its own.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/operations.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

// A larger head is refused with an InputError.
inline constexpr int kMaxAttentionHeadSize = 512;

struct AttentionLimits {
  int compute_capability = 0;  // 10 * major + minor
  int shared_bytes = 0;        // For one block, after opting in.
};

// The checks of the two functions below, for a caller that goes round them.
void check_attention(const op::AttentionForward& forward);
void check_attention(const op::AttentionBackward& backward);

void attention_forward(const op::AttentionForward& forward, const AttentionLimits& limits, const Context& context);
void attention_backward(const op::AttentionBackward& backward, const AttentionLimits& limits, cudaStream_t stream);

}  // namespace preftune::cuda
