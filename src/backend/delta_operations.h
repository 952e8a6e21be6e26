// The operations of a gated delta net: a short causal convolution, and the gated delta rule. The rules at the top of
// operations.h hold.
#pragma once

#include "backend/operations.h"

namespace preftune::op {

// How rows form texts, for operations that carry a state from token to token. The segments' queries cover each row
// once, in order.
//
// Without a cache, a follower starts from the final state of the segment that it follows, and any other segment from
// zeros. With a cache, segment s has the row cache_rows[s] of it to itself. It starts from that row, or from zeros if
// it begins a text, and leaves its final state there.
struct Sequences {
  std::span<const Segment> segments;  // In host memory; read before the call returns.
  Tensor device_segments;             // int32 [1, 7 * segments]: the same, in device memory
  Tensor cache_rows;                  // int32 [1, segments], with a cache
};

constexpr bool begins_text(const Segment& segment) {
  return segment.prefix_count == 0 && segment.key_count == segment.query_count;
}

// out[t, c] = silu(the sum over j < width of weight[c * width + j] * in[t - (width - 1) + j, c]), where t counts the
// tokens of a text, and `in` is zero before its first. The state is a text's last width - 1 inputs, oldest first.
struct Convolution {
  static constexpr int kMostWidth = 4;

  Tensor in;      // T [tokens, n]
  Tensor weight;  // fp32 [1, n * width]
  int width = 0;  // From 2 to kMostWidth.
  Sequences sequences;
};

struct ConvolutionForward {
  Tensor out;    // T [tokens, n]
  Tensor cache;  // fp32 [rows, (width - 1) * n], optional
  Convolution convolution;
};

struct ConvolutionBackward {
  Tensor in_gradient;      // T [tokens, n]
  Tensor weight_gradient;  // fp32 [1, n * width], optional, +=
  Tensor out_gradient;     // T [tokens, n]. It is overwritten by the gradient of silu's argument.
  Convolution convolution;
};

// Each value head h has a state S of [key_size, value_size], and uses the key head h / (value heads / key heads).
// With unit(x) = x / sqrt(sum x^2 + kEpsilon), each token does this:
//   S *= exp(-exp(log_rate[h]) * softplus(a[t, h] + a_bias[h]))
//   S += unit(k) (sigmoid(b[t, h]) * (v - S^T unit(k)))^T
//   out = S^T unit(q) / sqrt(key_size)
// The state is fp32. Matmuls within a chunk of tokens may round their factors to T.
struct DeltaRule {
  static constexpr float kEpsilon = 1e-6F;
  static constexpr int kChunk = 64;  // Each segment is cut into chunks of so many tokens, from its first.
  static constexpr int kSizeStep = 16;
  static constexpr int kMostSize = 128;

  Tensor q;            // T [tokens, key heads * key_size]
  Tensor k;            // T [tokens, key heads * key_size]
  Tensor v;            // T [tokens, value heads * value_size]
  Tensor a;            // T [tokens, value heads]
  Tensor b;            // T [tokens, value heads]
  Tensor log_rate;     // fp32 [1, value heads]
  Tensor a_bias;       // fp32 [1, value heads]
  int key_size = 0;    // A multiple of kSizeStep, up to kMostSize.
  int value_size = 0;  // Likewise.
  Sequences sequences;

  int64_t key_heads() const { return k.cols / key_size; }
  int64_t value_heads() const { return a.cols; }
  int64_t state_size() const { return int64_t{key_size} * v.cols; }          // [value heads][key_size][value_size]
  bool decodes() const { return q.rows == std::ssize(sequences.segments); }  // Each segment has one token.
  int64_t chunks() const;

  // Each depends on the extents and the segments alone, and grows no faster than the chunks.
  int64_t forward_scratch() const;
  int64_t backward_scratch() const;
};

struct DeltaRuleForward {
  Tensor out;      // T [tokens, value heads * value_size]
  Tensor cache;    // fp32 [rows, state_size()], optional
  Tensor scratch;  // fp32 [1, forward_scratch()], aligned to 256 bytes
  DeltaRule rule;
};

// It computes the states again, so the forward pass saves none. A segment's final state gets the sum of its followers'
// gradients, in a fixed order.
struct DeltaRuleBackward {
  Tensor q_gradient;         // T, like q
  Tensor k_gradient;         // T, like k
  Tensor v_gradient;         // T, like v
  Tensor a_gradient;         // T, like a
  Tensor b_gradient;         // T, like b
  Tensor log_rate_gradient;  // fp32 [1, value heads], optional, +=
  Tensor a_bias_gradient;    // fp32 [1, value heads], optional, +=
  Tensor scratch;            // fp32 [1, backward_scratch()], aligned to 256 bytes
  Tensor out_gradient;       // T [tokens, value heads * value_size]
  DeltaRule rule;
};

}  // namespace preftune::op
