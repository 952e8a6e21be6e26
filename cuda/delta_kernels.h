// The stages of the chunked gated delta rule, which delta_chunks.cuh explains. The operands are checked, and not empty.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/delta_operations.h"
#include "cuda/kernels.h"

namespace preftune::cuda {

// All that does not depend on a state.
void prepare_chunks(const op::DeltaRule& rule, const Tensor& scratch, cudaStream_t stream);
// Each chunk's first state, and its updates. `cache` may be empty.
void scan_states(const op::DeltaRule& rule, const Tensor& scratch, const Tensor& cache, cudaStream_t stream);
void chunk_outputs(const op::DeltaRuleForward& forward, cudaStream_t stream);

// What each chunk's outputs give to the gradients of its state and its updates.
void chunk_outputs_backward(const op::DeltaRuleBackward& backward, cudaStream_t stream);
// Completes those gradients, and writes v's.
void scan_state_gradients(const op::DeltaRuleBackward& backward, cudaStream_t stream);
// All other gradients.
void chunk_gradients(const op::DeltaRuleBackward& backward, const Context& context);

}  // namespace preftune::cuda
