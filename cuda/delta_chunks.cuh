// What the kernels of the chunked gated delta rule share. For one head and chunk, let Q and K have unit rows, S be the
// state at the chunk's start, G[i] the sum of the log decays up to token i, and D[i, j] = exp(G[i] - G[j]) for i >= j:
//   inverse = (I + the part of diag(beta) (D * K K^T) below the diagonal)^-1      delta_prepare.cu
//   U = inverse diag(beta) (V - diag(exp G) K S), the tokens' updates             delta_scan.cu
//   next S = exp(G[last]) S + K^T diag(D[last, :]) U                              delta_scan.cu
//   out = (diag(exp G) Q S + (D * Q K^T) U) / sqrt(key_size)                      delta_output.cu
// The backward pass repeats the first three, and then runs delta_output.cu's other kernel, the scan in reverse, and
// delta_gradient.cu.
#pragma once

#include <cmath>
#include <cstdint>

#include "backend/delta_scratch.h"
#include "cuda/block_product.cuh"

namespace preftune::cuda {

inline constexpr int kChunkTokens = op::DeltaRule::kChunk;
inline constexpr int kMostKeySize = op::DeltaRule::kMostSize;

struct ChunkRows {
  int32_t first;
  int32_t count;
};

// One token's factors, for one value head.
struct alignas(16) Gate {
  __device__ float decay_from_start() const { return expf(high + low); }
  __device__ float decay_since(const Gate& earlier) const { return expf((high - earlier.high) + (low - earlier.low)); }

  // G = high + low. In one float, a large G would leave few digits in the difference of two.
  float high;
  float low;
  float decay_to_end;
  float beta;
  // The stored q is the operand's times q_power, a power of 2, which keeps fp16 in range and rounds nothing. Times
  // q_scale it has unit length. Likewise k.
  float q_scale;
  float k_scale;
  float q_power;
  float k_power;
};
static_assert(sizeof(Gate) == op::DeltaScratch::kGateFloats * sizeof(float));

// The largest power of 2 that is not above a positive, normal number.
__device__ __forceinline__ float power_below(float x) { return __uint_as_float(__float_as_uint(x) & 0x7F800000U); }

// An operand with a row for each token, at any alignment.
template <class T>
struct TokenRows : Matrix<T> {
  static constexpr int kWidth = kVectorWidth<T>;

  // Implicit, like Matrix.
  TokenRows(const Tensor& tensor) : Matrix<T>(tensor), aligned(rows_aligned(kWidth, {tensor})) {}

  // Zeros beyond the chunk's last token.
  __device__ Pack<kWidth> read(ChunkRows rows, int token, int col) const {
    const auto vector = load_first<kWidth>(this->at(rows.first + token, col), token < rows.count ? kWidth : 0, aligned);
    Pack<kWidth> pack;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack[i] = static_cast<float>(vector.elements[i]);
    return pack;
  }

  // Writes value_at(place) for the places of `sums` that are tokens.
  template <class Sums, class ValueAt>
  __device__ __forceinline__ void write(ChunkRows rows, int first_col, const Sums& sums,
                                        const ValueAt& value_at) const {
    sums.each_pair([&](Place first, Place second) {
      if (first.row >= rows.count) return;
      T* const to = this->at(rows.first + first.row, first_col + first.col);
      const Pack<2> pair{value_at(first), value_at(second)};
      if (aligned) {
        store(to, pair);
      } else {
        to[0] = static_cast<T>(pair[0]);
        to[1] = static_cast<T>(pair[1]);
      }
    });
  }

  bool aligned;
};

// The parts of op::DeltaScratch. `head` is a value head.
template <class T>
class Chunks {
 public:
  Chunks(const op::DeltaRule& rule, const Tensor& scratch, bool backward)
      : count(static_cast<int>(rule.chunks())),
        key_size(rule.key_size),
        value_size(rule.value_size),
        key_heads(static_cast<int>(rule.key_heads())),
        value_heads(static_cast<int>(rule.value_heads())),
        group_size(value_heads / key_heads),
        out_scale(1 / std::sqrt(static_cast<float>(key_size))),
        data(scratch.row<float>()),
        parts_(rule, backward) {}

  __device__ ChunkRows& rows(int chunk) const { return part<ChunkRows>(parts_.chunk_rows)[chunk]; }
  __device__ int32_t& first_chunk(int segment) const { return part<int32_t>(parts_.first_chunks)[segment]; }
  __device__ Gate* gates(int chunk, int head) const {
    return part<Gate>(parts_.gates) + index(chunk, head) * kChunkTokens;
  }
  __device__ Tile<T> q(int chunk, int key_head) const { return keys(parts_.q, chunk, key_head); }
  __device__ Tile<T> k(int chunk, int key_head) const { return keys(parts_.k, chunk, key_head); }
  __device__ Tile<T> inverse(int chunk, int head) const {
    return tile(parts_.inverses, index(chunk, head), kChunkTokens, kChunkTokens);
  }
  // V, until the scan has made U of it.
  __device__ Tile<T> updates(int chunk, int head) const { return values(parts_.updates, chunk, head); }
  __device__ Tile<T> state(int chunk, int head) const { return states(parts_.states, chunk, head); }
  // A prompt's final state. In the reverse scan, the gradient of a follower's first.
  __device__ float* carry(int segment, int head) const {
    return data + parts_.carries + index(segment, head) * key_size * value_size;
  }

  // The gradients in the scratch are the true ones divided by gradient_scale().
  __device__ Tile<T> out_gradient(int chunk, int head) const { return values(parts_.out_gradients, chunk, head); }
  // The part of U's gradient that comes from the chunk's outputs. The reverse scan adds the rest, and leaves
  // Z = inverse^T (U's gradient).
  __device__ Tile<T> update_gradient(int chunk, int head) const { return values(parts_.update_gradients, chunk, head); }
  // The part of S's gradient that comes from the chunk's outputs. The reverse scan leaves the next S's gradient.
  __device__ Tile<T> state_gradient(int chunk, int head) const { return states(parts_.state_gradients, chunk, head); }
  __device__ float& gain(int key_head) const { return data[parts_.gains + key_head]; }
  __device__ float gradient_scale(int key_head) const { return __fdividef(out_scale, gain(key_head)); }
  // The chunk's shares of the gradients of log_rate and then of a_bias.
  __device__ float* sums(int chunk) const { return data + parts_.sums + 2 * index(chunk, 0); }
  Tensor all_sums() const { return Tensor::dense(data + parts_.sums, DType::kFp32, count, 2 * value_heads); }

  int count;
  int key_size;
  int value_size;
  int key_heads;
  int value_heads;
  int group_size;
  float out_scale;
  float* data;

 private:
  template <class Element>
  __device__ Element* part(int64_t offset) const {
    return reinterpret_cast<Element*>(data + offset);
  }
  __device__ int64_t index(int chunk, int head) const { return int64_t{chunk} * value_heads + head; }
  __device__ Tile<T> tile(int64_t offset, int64_t number, int height, int width) const {
    return {part<T>(offset) + number * (height * width), width};
  }
  __device__ Tile<T> keys(int64_t offset, int chunk, int key_head) const {
    return tile(offset, int64_t{chunk} * key_heads + key_head, kChunkTokens, key_size);
  }
  __device__ Tile<T> values(int64_t offset, int chunk, int head) const {
    return tile(offset, index(chunk, head), kChunkTokens, value_size);
  }
  __device__ Tile<T> states(int64_t offset, int chunk, int head) const {
    return tile(offset, index(chunk, head), key_size, value_size);
  }

  op::DeltaScratch parts_;
};

// The gates of a chunk, into shared memory. A barrier must follow.
__device__ __forceinline__ void copy_gates(Gate* to, const Gate* from) {
  if (threadIdx.x < kChunkTokens) to[threadIdx.x] = from[threadIdx.x];
}

}  // namespace preftune::cuda
