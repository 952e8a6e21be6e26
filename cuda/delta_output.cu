// The outputs of the chunked gated delta rule, out = (diag(exp G) Q S + scores U) / sqrt(key_size) with
// scores = D * Q K^T, and the gradients that they give to S and U. A block takes a chunk and a value head.
#include "cuda/delta_chunks.cuh"
#include "cuda/delta_kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

constexpr int kSliceCols = 64;

// Once the scores are made, a slice of the value columns takes the place of k.
template <class T, class Slice>
struct OutputShared {
  Gate gates[kChunkTokens];
  SharedTile<T, kChunkTokens, kChunkTokens> scores;
  Staged<T, kChunkTokens, kMostKeySize> q;
  union {
    Staged<T, kChunkTokens, kMostKeySize> k;
    Slice slice;
  };
};

template <class T>
struct ForwardSlice {
  Staged<T, kMostKeySize, kSliceCols> state;
  Staged<T, kChunkTokens, kSliceCols> updates;
};

template <class T>
struct BackwardSlice {
  SharedTile<T, kChunkTokens, kSliceCols> gradient;
  SharedTile<T, kChunkTokens, kSliceCols> decayed_gradient;
};

// Fills the gates and the scores, and returns q. A barrier must follow.
template <class T, class Slice>
__device__ __forceinline__ Tile<T> make_scores(OutputShared<T, Slice>& shared, const Chunks<T>& chunks, int chunk,
                                               int head) {
  const Tile<T> q = chunks.q(chunk, head / chunks.group_size);
  const Tile<T> k = chunks.k(chunk, head / chunks.group_size);
  shared.q.start(q, kChunkTokens, chunks.key_size);
  shared.k.start(k, kChunkTokens, chunks.key_size);
  copy_gates(shared.gates, chunks.gates(chunk, head));
  wait_for_staged();
  BlockSums<kChunkTokens, kChunkTokens> dots;
  dots.add_product(shared.q.view(q), transposed(shared.k.view(k)), chunks.key_size);
  dots.store(shared.scores.tile(), [&](Place at) {
    const Gate& query = shared.gates[at.row];
    const Gate& key = shared.gates[at.col];
    return at.row < at.col ? 0 : dots[at] * query.q_scale * key.k_scale * query.decay_since(key);
  });
  return shared.q.view(q);
}

template <class T>
__global__ void __launch_bounds__(kProductThreads, 2) delta_output_kernel(Chunks<T> chunks, TokenRows<T> out) {
  using Sums = BlockSums<kChunkTokens, kSliceCols>;
  auto& shared = shared_memory_as<OutputShared<T, ForwardSlice<T>>>();
  const int chunk = static_cast<int>(blockIdx.x) / chunks.value_heads;
  const int head = static_cast<int>(blockIdx.x) % chunks.value_heads;
  const Tile<T> q = make_scores(shared, chunks, chunk, head);
  float reading[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Gate& gate = shared.gates[Sums::row(r)];
    reading[r] = gate.q_scale * gate.decay_from_start();
  }

  for (int first = 0; first < chunks.value_size; first += kSliceCols) {
    const int cols = min(chunks.value_size - first, int{kSliceCols});
    const Tile<T> state = chunks.state(chunk, head).from_col(first);
    const Tile<T> updates = chunks.updates(chunk, head).from_col(first);
    __syncthreads();
    shared.slice.state.start(state, chunks.key_size, cols);
    shared.slice.updates.start(updates, kChunkTokens, cols);
    wait_for_staged();
    Sums sums(kChunkTokens, cols);
    sums.add_product(q, shared.slice.state.view(state), chunks.key_size);
    sums.each([&](Place at) { sums[at] *= reading[at.own_row]; });
    sums.add_product(shared.scores.tile(), shared.slice.updates.view(updates), kChunkTokens);
    out.write(chunks.rows(chunk), head * chunks.value_size + first, sums,
              [&](Place at) { return chunks.out_scale * sums[at]; });
  }
}

// The backward pass is linear in the output's gradient. In fp16 that is multiplied by a gain, the power of 2 that
// brings a key head's largest value to between 4 and 8. So the terms that are rounded to fp16 neither vanish when the
// gradient is small, nor overflow under a loss scale.
template <class T>
constexpr bool kHasGain = std::is_same_v<T, __half>;

// A block takes a chunk and a key head. Its result lies where the chunk's sums go later.
template <class T>
__global__ void __launch_bounds__(kProductThreads) largest_gradient_kernel(Chunks<T> chunks, TokenRows<T> gradient) {
  const int chunk = static_cast<int>(blockIdx.x) / chunks.key_heads;
  const int key_head = static_cast<int>(blockIdx.x) % chunks.key_heads;
  const ChunkRows rows = chunks.rows(chunk);
  float largest = 0;
  for (int head = key_head * chunks.group_size; head < (key_head + 1) * chunks.group_size; ++head) {
    each_vector<T, op::DeltaRule::kMostSize>(rows.count, chunks.value_size, [&](int token, int col) {
      const auto pack = gradient.read(rows, token, head * chunks.value_size + col);
#pragma unroll
      for (int i = 0; i < kVectorWidth<T>; ++i) largest = fmaxf(largest, fabsf(pack[i]));
    });
  }
  largest = block_max(largest);
  if (threadIdx.x == 0) chunks.sums(chunk)[key_head] = largest;
}

template <class T>
__device__ __forceinline__ float find_gain(const Chunks<T>& chunks, int key_head) {
  float largest = 0;
  if constexpr (kHasGain<T>) {
    for (int chunk = static_cast<int>(threadIdx.x); chunk < chunks.count; chunk += kProductThreads) {
      largest = fmaxf(largest, chunks.sums(chunk)[key_head]);
    }
    largest = block_max(largest);
  }
  // An infinite gradient passes through, for the loss scaler to see.
  return largest > 0 && largest < INFINITY ? __fdividef(4, power_below(largest)) : 1;
}

template <class T>
__global__ void __launch_bounds__(kProductThreads, 2)
    delta_output_backward_kernel(Chunks<T> chunks, TokenRows<T> out_gradient) {
  auto& shared = shared_memory_as<OutputShared<T, BackwardSlice<T>>>();
  const int chunk = static_cast<int>(blockIdx.x) / chunks.value_heads;
  const int head = static_cast<int>(blockIdx.x) % chunks.value_heads;
  const ChunkRows rows = chunks.rows(chunk);
  const float gain = find_gain(chunks, head / chunks.group_size);
  if (chunk == 0 && head % chunks.group_size == 0 && threadIdx.x == 0) chunks.gain(head / chunks.group_size) = gain;
  const Tile<T> q = make_scores(shared, chunks, chunk, head);

  for (int first = 0; first < chunks.value_size; first += kSliceCols) {
    const int cols = min(chunks.value_size - first, int{kSliceCols});
    __syncthreads();
    each_vector<T, kSliceCols>(kChunkTokens, cols, [&](int token, int col) {
      auto pack = out_gradient.read(rows, token, head * chunks.value_size + first + col);
#pragma unroll
      for (int i = 0; i < kVectorWidth<T>; ++i) pack[i] *= gain;
      store(chunks.out_gradient(chunk, head).at(token, first + col), pack);
      store_vector(shared.slice.gradient.tile().at(token, col), pack);
      const float reading = shared.gates[token].q_scale * shared.gates[token].decay_from_start();
#pragma unroll
      for (int i = 0; i < kVectorWidth<T>; ++i) pack[i] *= reading;
      store_vector(shared.slice.decayed_gradient.tile().at(token, col), pack);
    });
    __syncthreads();
    BlockSums<kChunkTokens, kSliceCols> to_updates(kChunkTokens, cols);
    to_updates.add_product(transposed(shared.scores.tile()), shared.slice.gradient.tile(), kChunkTokens);
    to_updates.store(chunks.update_gradient(chunk, head).from_col(first));
    BlockSums<kMostKeySize, kSliceCols> to_state(chunks.key_size, cols);
    to_state.add_product(transposed(q), shared.slice.decayed_gradient.tile(), kChunkTokens);
    to_state.store(chunks.state_gradient(chunk, head).from_col(first));
  }
}

}  // namespace

void chunk_outputs(const op::DeltaRuleForward& forward, cudaStream_t stream) {
  with_type(forward.rule.v.dtype, [&]<class T>() {
    const Chunks<T> chunks(forward.rule, forward.scratch, false);
    launch(delta_output_kernel<T>, chunks.count * chunks.value_heads, kProductThreads,
           sizeof(OutputShared<T, ForwardSlice<T>>), stream, chunks, forward.out);
  });
}

void chunk_outputs_backward(const op::DeltaRuleBackward& backward, cudaStream_t stream) {
  with_type(backward.rule.v.dtype, [&]<class T>() {
    const Chunks<T> chunks(backward.rule, backward.scratch, true);
    if constexpr (kHasGain<T>) {
      launch(largest_gradient_kernel<T>, chunks.count * chunks.key_heads, kProductThreads, 0, stream, chunks,
             backward.out_gradient);
    }
    launch(delta_output_backward_kernel<T>, chunks.count * chunks.value_heads, kProductThreads,
           sizeof(OutputShared<T, BackwardSlice<T>>), stream, chunks, backward.out_gradient);
  });
}

}  // namespace preftune::cuda
