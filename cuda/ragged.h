// The kernels on either side of a call of cuDNN's. It knows no shared prefix, so each segment becomes a sequence whose
// keys and values are a copy of its prefix's followed by its own. Queries and outputs stay where they are.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/operations.h"
#include "cuda/cudnn.h"

namespace preftune::cuda {

// Where one call's arrays lie in the workspace. All but the library's part are as RaggedOperands describes them.
struct RaggedWorkspace {
  // The tensors whose tokens have strides of their own.
  enum Offsets : uint8_t { kOfQ, kOfOut, kOfQGradient, kOfOutGradient, kOfKeys, kOffsetKinds };

  // With null `memory`, only `bytes` means anything.
  RaggedWorkspace(const RaggedShape& shape, void* memory);

  Tensor counts;       // int32 [2, padded]: of the queries, and of the keys
  Tensor offsets;      // A row for each kind, with an int64_t in two int32 columns
  Tensor log_sum_exp;  // fp32 [sequences * heads, longest]
  Tensor k;            // T [sequences * longest, kv_heads * head_size], as are the next three
  Tensor v;
  Tensor k_gradient;
  Tensor v_gradient;
  // fp32 [2 * longest, 2 * kv_heads * head_size]. The sums so far of a prompt whose followers go on in the next call.
  // Calls read one half and write the other, in turn.
  Tensor carry;
  int64_t bytes = 0;  // Of all these. The library's part follows.
};

// Some heads of some neighbouring segments of a pass without a cache. The tensors are those heads' columns or rows.
struct RaggedCall {
  RaggedShape shape;
  const op::Segment* segments;  // In device memory: the call's first.
  int count;
  int parity;  // Of its place among the calls for these heads.
  Tensor k;
  Tensor v;
  Tensor log_sum_exp;
};

// Fills the counts, the offsets, k and v, and for a backward pass the log-sum-exp.
void gather_ragged(const RaggedCall& call, const RaggedWorkspace& workspace, cudaStream_t stream);

void scatter_log_sum_exp(const RaggedCall& call, const RaggedWorkspace& workspace, cudaStream_t stream);

// Sums a prompt's gradients over its copies, in fp32 and in the order of the segments. They are written by the call
// that has its last follower.
void scatter_key_gradients(const RaggedCall& call, const RaggedWorkspace& workspace, const Tensor& k_gradient,
                           const Tensor& v_gradient, cudaStream_t stream);

}  // namespace preftune::cuda
