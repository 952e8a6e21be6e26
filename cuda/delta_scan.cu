// The sequential part of the chunked gated delta rule. A block takes 32 value columns of one head through the chunks
// of one segment, with the state in registers. In reverse, the state's gradient dS takes the same three matmuls:
//   U = inverse diag(beta) (V - diag(exp G) K S)       S <- exp(G[last]) S + K^T diag(D[last, :]) U
//   Z = inverse^T (dU + diag(D[last, :]) K dS)         dS <- exp(G[last]) dS - K^T diag(beta exp G) Z + own
// where dU and `own` come from the chunk's outputs. v's gradient is diag(beta) Z.
#include "cuda/delta_chunks.cuh"
#include "cuda/delta_kernels.h"
#include "cuda/sequences.cuh"

namespace preftune::cuda {
namespace {

// One text with 32 heads of 128 then makes 128 blocks.
constexpr int kSliceCols = 32;

using StateSums = BlockSums<kMostKeySize, kSliceCols>;
using TokenSums = BlockSums<kChunkTokens, kSliceCols>;

template <class T>
struct ScanShared {
  SharedTile<T, kMostKeySize, kSliceCols> state;
  SharedTile<T, kChunkTokens, kSliceCols> right_side;
  SharedTile<T, kChunkTokens, kSliceCols> solution;
  Staged<T, kChunkTokens, kMostKeySize> k[2];  // The first and the last matmul read k, so the next needs other room.
  Staged<T, kChunkTokens, kChunkTokens> inverse;
};

struct Slice {
  int segment;
  int head;
  int first_col;
  int cols;
};

template <class T>
__device__ __forceinline__ Slice slice_of_block(const Chunks<T>& chunks) {
  const int slices = (chunks.value_size + kSliceCols - 1) / kSliceCols;
  const int block = static_cast<int>(blockIdx.x);
  const int first_col = block % slices * kSliceCols;
  return {block / slices / chunks.value_heads, block / slices % chunks.value_heads, first_col,
          min(chunks.value_size - first_col, int{kSliceCols})};
}

// What a thread needs of a chunk. It is loaded a chunk ahead, as k and the inverse are.
template <class T>
struct OwnInputs {
  TokenSums::Elements<T> values;
  Gate gates[2];
};

// Takes `state` through the segment's chunks. `solved(chunk, sums, gates)` sees U or Z before it is rounded.
template <bool kReverse, class T, class Solved>
__device__ __forceinline__ void scan(StateSums& state, const Chunks<T>& chunks, Slice slice, int tokens,
                                     const Solved& solved) {
  auto& shared = shared_memory_as<ScanShared<T>>();
  const int head = slice.head;
  const int key_head = head / chunks.group_size;
  const int count = (tokens + kChunkTokens - 1) / kChunkTokens;
  const auto values_of = [&](int chunk) {
    return (kReverse ? chunks.update_gradient(chunk, head) : chunks.updates(chunk, head)).from_col(slice.first_col);
  };
  const auto load_own = [&](int chunk) {
    const Gate* gates = chunks.gates(chunk, head);
    return OwnInputs<T>{TokenSums(kChunkTokens, slice.cols).load(values_of(chunk)),
                        {gates[TokenSums::row(0)], gates[TokenSums::row(1)]}};
  };

  int chunk = chunks.first_chunk(slice.segment) + (kReverse ? count - 1 : 0);
  shared.k[0].start(chunks.k(chunk, key_head), kChunkTokens, chunks.key_size);
  cp_commit();
  shared.inverse.start(chunks.inverse(chunk, head), kChunkTokens, kChunkTokens);
  cp_commit();
  OwnInputs<T> next_own = load_own(chunk);

  for (int step = 0; step < count; ++step) {
    const int next = chunk + (kReverse ? -1 : 1);
    const bool has_next = step + 1 < count;
    const OwnInputs<T> own = next_own;
    const Tile<T> kept_state =
        (kReverse ? chunks.state_gradient(chunk, head) : chunks.state(chunk, head)).from_col(slice.first_col);
    const Gate last_gate = chunks.gates(chunk, head)[kChunkTokens - 1];
    StateSums::Elements<T> from_outputs{};
    if constexpr (kReverse) from_outputs = state.load(kept_state);
    state.store(shared.state.tile());
    cp_wait<1>();
    __syncthreads();

    if (has_next) {
      shared.k[(step + 1) % 2].start(chunks.k(next, key_head), kChunkTokens, chunks.key_size);
      next_own = load_own(next);
    }
    cp_commit();
    const Tile<T> k = shared.k[step % 2].view(chunks.k(chunk, key_head));
    float reading[2];
    float writing[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Gate& gate = own.gates[r];
      const float early = -gate.beta * gate.decay_from_start() * gate.k_scale;
      const float late = gate.decay_to_end * gate.k_scale;
      reading[r] = kReverse ? late : early;
      writing[r] = kReverse ? early : late;
    }
    TokenSums recalled(kChunkTokens, slice.cols);
    recalled.add_product(k, shared.state.tile(), chunks.key_size);
    recalled.store(shared.right_side.tile(), [&](Place at) {
      return (kReverse ? 1 : own.gates[at.own_row].beta) * own.values[at] + reading[at.own_row] * recalled[at];
    });
    each_vector<T, kSliceCols>(chunks.key_size, slice.cols, [&](int row, int col) {
      *reinterpret_cast<uint4*>(kept_state.at(row, col)) = *reinterpret_cast<uint4*>(shared.state.tile().at(row, col));
    });
    cp_wait<1>();
    __syncthreads();

    const Tile<T> inverse = shared.inverse.view(chunks.inverse(chunk, head));
    TokenSums solution(kChunkTokens, slice.cols);
    if constexpr (kReverse) {
      solution.add_product(transposed(inverse), shared.right_side.tile(), kChunkTokens);
    } else {
      solution.add_product(inverse, shared.right_side.tile(), kChunkTokens);
    }
    solution.store(shared.solution.tile(), [&](Place at) { return writing[at.own_row] * solution[at]; });
    solution.store(values_of(chunk));
    solved(chunk, solution, own.gates);
    __syncthreads();

    if (has_next) shared.inverse.start(chunks.inverse(next, head), kChunkTokens, kChunkTokens);
    cp_commit();
    // Summed apart from the state, since tensor cores truncate, and would shrink it a little in every chunk.
    StateSums added(chunks.key_size, slice.cols);
    added.add_product(transposed(k), shared.solution.tile(), kChunkTokens);
    const float decay = last_gate.decay_from_start();
    state.each(
        [&](Place at) { state[at] = decay * state[at] + (kReverse ? added[at] + from_outputs[at] : added[at]); });
    chunk = next;
  }
}

// Each kernel takes either the followers or all other segments.
template <class T>
__global__ void __launch_bounds__(kProductThreads, 2)
    delta_scan_kernel(Chunks<T> chunks, DeviceSequences sequences, Matrix<float> cache, bool followers) {
  const Slice slice = slice_of_block(chunks);
  if (sequences.follows(slice.segment) != followers) return;
  const auto cached = [&] {
    return cache.at(sequences.cache_rows[slice.segment], int64_t{slice.head} * chunks.key_size * chunks.value_size);
  };
  const auto offset = [&](Place at) { return at.row * chunks.value_size + slice.first_col + at.col; };

  StateSums state(chunks.key_size, slice.cols);
  if (followers || (sequences.cached() && !op::begins_text(sequences[slice.segment]))) {
    const float* first = followers ? chunks.carry(sequences.prompt_of(slice.segment), slice.head) : cached();
    state.each([&](Place at) { state[at] = first[offset(at)]; });
  }
  scan<false>(state, chunks, slice, sequences[slice.segment].query_count, [](int, TokenSums&, const Gate*) {});
  if (sequences.cached() || sequences[slice.segment].followers > 0) {
    float* last = sequences.cached() ? cached() : chunks.carry(slice.segment, slice.head);
    state.each([&](Place at) { last[offset(at)] = state[at]; });
  }
}

template <class T>
__global__ void __launch_bounds__(kProductThreads, 2)
    delta_reverse_scan_kernel(Chunks<T> chunks, DeviceSequences sequences, TokenRows<T> v_gradient, bool followers) {
  const Slice slice = slice_of_block(chunks);
  if (sequences.follows(slice.segment) != followers) return;
  const op::Segment segment = sequences[slice.segment];
  const auto carry = [&](int index, Place at) -> float& {
    return chunks.carry(index, slice.head)[at.row * chunks.value_size + slice.first_col + at.col];
  };

  StateSums gradient(chunks.key_size, slice.cols);
#pragma unroll 1
  for (int i = 1; i <= segment.followers; ++i) {
    gradient.each([&](Place at) { gradient[at] += carry(slice.segment + i, at); });
  }
  const float scale = chunks.gradient_scale(slice.head / chunks.group_size);
  const int first_chunk = chunks.first_chunk(slice.segment);
  scan<true>(gradient, chunks, slice, segment.query_count, [&](int chunk, TokenSums& z, const Gate* gates) {
    const int done = (chunk - first_chunk) * kChunkTokens;
    v_gradient.write({segment.query_begin + done, segment.query_count - done},
                     slice.head * chunks.value_size + slice.first_col, z,
                     [&](Place at) { return scale * gates[at.own_row].beta * z[at]; });
  });
  if (followers) gradient.each([&](Place at) { carry(slice.segment, at) = gradient[at]; });
}

unsigned scan_blocks(const op::DeltaRule& rule) {
  return static_cast<unsigned>(std::ssize(rule.sequences.segments) * rule.value_heads() *
                               ceil_div(rule.value_size, kSliceCols));
}

}  // namespace

void scan_states(const op::DeltaRule& rule, const Tensor& scratch, const Tensor& cache, cudaStream_t stream) {
  with_type(rule.v.dtype, [&]<class T>() {
    const auto run = [&](bool followers) {
      launch(delta_scan_kernel<T>, scan_blocks(rule), kProductThreads, sizeof(ScanShared<T>), stream,
             Chunks<T>(rule, scratch, false), rule.sequences, cache, followers);
    };
    run(false);
    if (op::has_followers(rule.sequences)) run(true);
  });
}

void scan_state_gradients(const op::DeltaRuleBackward& backward, cudaStream_t stream) {
  const op::DeltaRule& rule = backward.rule;
  with_type(rule.v.dtype, [&]<class T>() {
    const auto run = [&](bool followers) {
      launch(delta_reverse_scan_kernel<T>, scan_blocks(rule), kProductThreads, sizeof(ScanShared<T>), stream,
             Chunks<T>(rule, backward.scratch, true), rule.sequences, backward.v_gradient, followers);
    };
    if (op::has_followers(rule.sequences)) run(true);
    run(false);
  });
}

}  // namespace preftune::cuda
