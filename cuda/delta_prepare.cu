// The part of the chunked gated delta rule that needs no state: the chunks' rows, the norms of q and k, the gates and
// the triangular inverse. It also copies q, k and v into whole, aligned chunks, so later kernels test no edges.
#include "cuda/delta_chunks.cuh"
#include "cuda/delta_gates.cuh"
#include "cuda/delta_kernels.h"
#include "cuda/sequences.cuh"

namespace preftune::cuda {
namespace {

// One warp, which takes 32 segments at a time.
template <class T>
__global__ void __launch_bounds__(kLanes) list_chunks_kernel(Chunks<T> chunks, DeviceSequences sequences) {
  const int lane = static_cast<int>(threadIdx.x);
  int listed = 0;
  for (int first = 0; first < sequences.count; first += kLanes) {
    const int index = first + lane;
    const op::Segment segment = index < sequences.count ? sequences[index] : op::Segment{};
    const int own = (segment.query_count + kChunkTokens - 1) / kChunkTokens;
    int up_to_own = own;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int before = __shfl_sync(kWholeWarp, up_to_own, max(lane - distance, 0));
      if (lane >= distance) up_to_own += before;
    }
    const int first_chunk = listed + up_to_own - own;
    if (index < sequences.count) chunks.first_chunk(index) = first_chunk;
    for (int i = 0; i < own; ++i) {
      const int done = i * kChunkTokens;
      chunks.rows(first_chunk + i) = {segment.query_begin + done, min(segment.query_count - done, int{kChunkTokens})};
    }
    listed += __shfl_sync(kWholeWarp, up_to_own, kLanes - 1);
  }
}

// A thread inverts one column for one value head.
constexpr int kHeadsAtOnce = kProductThreads / kChunkTokens;

struct InverseNorm {
  float power;
  float scale;
};

template <class T>
struct PrepareShared {
  SharedTile<T, kChunkTokens, kMostKeySize> k;
  SharedTile<float, kChunkTokens, kChunkTokens> cosines;  // K K^T
  Gate gates[kHeadsAtOnce][kChunkTokens];
  float log_decays[kHeadsAtOnce][kChunkTokens];
  InverseNorm q_norms[kChunkTokens];
  InverseNorm k_norms[kChunkTokens];
};

// A quad takes a token. `write(token, col, pack)` gets the values times the norm's power.
template <class T, class Write>
__device__ __forceinline__ void normalise(InverseNorm* norms, TokenRows<T> from, ChunkRows rows, int first_col,
                                          int size, const Write& write) {
  constexpr int kWidth = kVectorWidth<T>;
  const int token = static_cast<int>(threadIdx.x / kQuad);
  const int own_col = static_cast<int>(threadIdx.x % kQuad) * kWidth;
  float squares = 0;
  for (int col = own_col; col < size; col += kQuad * kWidth) {
    const Pack<kWidth> pack = from.read(rows, token, first_col + col);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) squares += pack[i] * pack[i];
  }
  const float inverse = rsqrtf(quad_sum(squares) + op::DeltaRule::kEpsilon);
  const float power = power_below(inverse);
  if (own_col == 0) norms[token] = {power, __fdividef(inverse, power)};
  for (int col = own_col; col < size; col += kQuad * kWidth) {
    Pack<kWidth> pack = from.read(rows, token, first_col + col);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack[i] *= power;
    write(token, col, pack);
  }
}

// Sets the gate's decays. `low` collects what each addition to `high` rounds away (Knuth's two-sum).
__device__ __forceinline__ void sum_decays(Gate& gate, const float* log_decays, int token) {
  float after = 0;
#pragma unroll 4
  for (int i = 0; i < kChunkTokens; ++i) {
    const float term = i <= token ? log_decays[i] : 0;
    const float sum = gate.high + term;
    const float added = sum - gate.high;
    gate.low += (gate.high - (sum - added)) + (term - added);
    gate.high = sum;
    after += log_decays[i] - term;
  }
  gate.decay_to_end = expf(after);
}

// By forward substitution. The inverse is D times the one without decays, so the heads of a group share `cosines`.
template <class T>
__device__ __forceinline__ void invert_column(Tile<T> inverse, Tile<float> cosines, const Gate* gates, int col) {
  const Gate own = gates[col];
  float column[kChunkTokens];
#pragma unroll
  for (int row = 0; row < kChunkTokens; ++row) {
    Pack<4> sums{};
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += 4) {
      if (first >= row) continue;
      const Pack<4> factors = load<4>(cosines.at(row, first));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) sums[i] += factors[i] * column[first + i];
      }
    }
    column[row] = row == col ? 1 : -gates[row].beta * ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    *inverse.at(row, col) = static_cast<T>(row < col ? 0 : column[row] * gates[row].decay_since(own));
  }
}

// A block takes a chunk and a key head.
template <class T>
__global__ void __launch_bounds__(kProductThreads, 2)
    delta_prepare_kernel(Chunks<T> chunks, TokenRows<T> q, TokenRows<T> k, TokenRows<T> v, GateInputs<T> inputs) {
  auto& shared = shared_memory_as<PrepareShared<T>>();
  const int chunk = static_cast<int>(blockIdx.x) / chunks.key_heads;
  const int key_head = static_cast<int>(blockIdx.x) % chunks.key_heads;
  const int first_head = key_head * chunks.group_size;
  const int end_head = first_head + chunks.group_size;
  const ChunkRows rows = chunks.rows(chunk);

  for (int head = first_head; head < end_head; ++head) {
    each_vector<T, op::DeltaRule::kMostSize>(kChunkTokens, chunks.value_size, [&](int token, int col) {
      store(chunks.updates(chunk, head).at(token, col), v.read(rows, token, head * chunks.value_size + col));
    });
  }
  normalise(shared.q_norms, q, rows, key_head * chunks.key_size, chunks.key_size,
            [&](int token, int col, const auto& pack) { store(chunks.q(chunk, key_head).at(token, col), pack); });
  normalise(shared.k_norms, k, rows, key_head * chunks.key_size, chunks.key_size,
            [&](int token, int col, const auto& pack) {
              store(chunks.k(chunk, key_head).at(token, col), pack);
              store_vector(shared.k.tile().at(token, col), pack);
            });
  __syncthreads();

  BlockSums<kChunkTokens, kChunkTokens> dots;
  dots.add_product(shared.k.tile(), transposed(shared.k.tile()), chunks.key_size);
  dots.store(shared.cosines.tile(),
             [&](Place at) { return dots[at] * shared.k_norms[at.row].scale * shared.k_norms[at.col].scale; });

  const int slot = static_cast<int>(threadIdx.x / kChunkTokens);
  const int token = static_cast<int>(threadIdx.x % kChunkTokens);
#pragma unroll 1
  for (int first = first_head; first < end_head; first += kHeadsAtOnce) {
    const int head = first + slot;
    const bool exists = head < end_head && token < rows.count;
    shared.log_decays[slot][token] = exists ? inputs.log_decay(rows.first + token, head) : 0;
    __syncthreads();
    if (head < end_head) {
      Gate gate{};
      gate.beta = exists ? inputs.beta(rows.first + token, head) : 0;
      gate.q_scale = shared.q_norms[token].scale;
      gate.k_scale = shared.k_norms[token].scale;
      gate.q_power = shared.q_norms[token].power;
      gate.k_power = shared.k_norms[token].power;
      sum_decays(gate, shared.log_decays[slot], token);
      shared.gates[slot][token] = gate;
      chunks.gates(chunk, head)[token] = gate;
    }
    __syncthreads();
    if (head < end_head) invert_column(chunks.inverse(chunk, head), shared.cosines.tile(), shared.gates[slot], token);
  }
}

}  // namespace

void prepare_chunks(const op::DeltaRule& rule, const Tensor& scratch, cudaStream_t stream) {
  with_type(rule.v.dtype, [&]<class T>() {
    const Chunks<T> chunks(rule, scratch, false);
    launch(list_chunks_kernel<T>, 1, kLanes, 0, stream, chunks, rule.sequences);
    launch(delta_prepare_kernel<T>, chunks.count * chunks.key_heads, kProductThreads, sizeof(PrepareShared<T>), stream,
           chunks, rule.q, rule.k, rule.v, rule);
  });
}

}  // namespace preftune::cuda
