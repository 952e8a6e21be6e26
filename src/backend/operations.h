// The contract of every operation that a device runs.
//
// `T` is the compute type: fp32, bf16 or fp16, one and the same in all of an operation's `T` tensors. Sums run in
// fp32. An output is overwritten unless its comment says "+=". Any tensor may be a slice of a wider one, with any
// stride and no alignment beyond its element's, and any extent may be zero. The same inputs give the same bits, run
// after run, so nothing sums with atomics.
#pragma once

#include <cstdint>
#include <span>

#include "tensor/tensor.h"
#include "tensor/weight_format.h"

namespace preftune::op {

// to = 0. Any type.
struct Zero {
  Tensor to;
};

// to = from, converted between floating-point types.
struct Copy {
  Tensor to;
  Tensor from;
};

// out (+)= scale * row_scales[row] * in. `out` may be `in`.
struct Scale {
  Tensor out;  // T [rows, n]
  Tensor in;   // T [rows, n]
  float scale = 1;
  bool accumulate = false;
  Tensor row_scales;  // fp32 [1, rows], optional
};

// out[row] = the sum over the columns of a * b
struct RowDots {
  Tensor out;  // fp32 [1, rows]
  Tensor a;    // T [rows, n]
  Tensor b;    // T [rows, n]
};

// out (+)= in / (1 - rate) where dropout_keeps(...) holds, and 0 elsewhere. It is its own backward pass.
struct Dropout {
  Tensor out;       // T [rows, n]; may be `in`
  Tensor in;        // T [rows, n]
  Tensor row_keys;  // int32 [1, rows]
  uint32_t seed = 0;
  uint32_t first_column = 0;  // Of `in`, in the whole activation of which it is a rank's share.
  float rate = 0;             // Below 1.
  bool accumulate = false;
};

// MurmurHash3's finaliser.
constexpr uint32_t mix_bits(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

constexpr bool dropout_keeps(uint32_t seed, uint32_t row_key, uint32_t column, float rate) {
  const uint32_t bits = mix_bits(mix_bits(row_key ^ seed) ^ mix_bits(column + seed));
  return (bits >> 8) >= static_cast<uint32_t>(rate * 0x1p24F);
}

// A box [rows, n] of a global matrix in a quantised format. A value is code * scale. Codes and one-byte scales are held
// in int32 tensors, whose rows are padded.
//
// In 8 bits, a code is a signed byte, and a row has one scale.
//
// In NF4 (tensor/nf4.h), byte j of a row has column 2j in its high half, and 2j + 1 in its low. Element (r, c) has the
// index i = first_index + r * global_cols + c in the global matrix, and lies in block i / 64. Row r of the scales
// starts with the block of (r, 0). With double quantisation a block has a byte, and
//   scale = scale_codes[byte] * scale_table[1 + i / 64 / 256] + scale_table[0],
// where the product is rounded to fp32 before the sum.
//
// MXFP4 (tensor/mxfp4.h) is laid out as NF4 is, but a block has 32 values and a byte, and scale = scale_codes[byte].
struct QuantisedMatrix {
  // A box that starts at a multiple of this column starts at a word of the codes, and at a word of the scales.
  static constexpr int64_t kColumnStep = 256;

  WeightFormat format = WeightFormat::kNf4;
  Tensor codes;   // int32 [rows, code_columns(format, n)]
  Tensor scales;  // [rows, scale_columns(...)], of scale_type(format)
  int64_t first_index = 0;
  int64_t global_cols = 0;
  Tensor scale_codes;  // fp32 [1, 256], where a scale is a byte
  Tensor scale_table;  // fp32 [1, scale_table_columns(...)], with double quantisation

  QuantisedMatrix slice_rows(Range rows) const;
  QuantisedMatrix slice_cols(Range cols) const;  // From a multiple of kColumnStep.
};

// out = the values of `weight`
struct Dequantize {
  Tensor out;              // T [rows, n]
  QuantisedMatrix weight;  // Of [rows, n]
};

// out (+)= op(a) op(b) + bias, where op transposes on request. With an inner extent of zero the product is zero. The
// product or the bias may be rounded to out's type before they are added.
struct Matmul {
  Tensor out;  // T or fp32 [m, n]
  Tensor a;    // T [m, k], or [k, m] if transposed
  Tensor b;    // T [k, n], or [n, k] if transposed
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  Tensor bias;  // fp32 [1, n], optional

  int64_t inner() const { return transpose_a ? a.rows : a.cols; }
};

// out = in W^T, for a few rows of `in`, straight from W's codes. Each weight is rounded to T, as by Dequantize.
struct QuantisedMatmul {
  static constexpr int64_t kMostRows = 128;

  Tensor out;              // T [m, n], with m <= kMostRows
  Tensor in;               // T [m, k]
  QuantisedMatrix weight;  // Of [n, k]
};

// out[row] += bias. With `bounds`, each group of rows has its own bias, and rows outside the groups are left alone.
struct AddBias {
  Tensor out;     // T or fp32 [rows, n]
  Tensor bias;    // fp32 [1, n], or [groups, n]
  Tensor bounds;  // int32 [1, groups + 1], optional: each group's first row, and then the end of the last
};

// out += the sum of the rows of `in`. With `bounds`, each group of rows has its own sum.
struct SumRows {
  Tensor out;     // fp32 [1, n], or [groups, n]
  Tensor in;      // T [rows, n]
  Tensor bounds;  // As in AddBias
};

// out[i] = scale * in[index[i]], or zeros where the index is negative.
struct GatherRows {
  Tensor out;    // T or fp32 [count, n]
  Tensor in;     // T [rows, n]
  Tensor index;  // int32 [1, count]
  float scale = 1;
};

// For each group g: out[targets[g]] += scale * the sum of in[sources[j]], over offsets[g] <= j < offsets[g + 1].
// No two groups have the same target. Without `accumulate`, the targets are overwritten.
struct ScatterAddRows {
  Tensor out;      // T or fp32 [rows, n]
  Tensor in;       // T or fp32 [count, n]
  Tensor targets;  // int32 [1, groups]
  Tensor offsets;  // int32 [1, groups + 1]
  Tensor sources;  // int32 [1, offsets[groups]]
  float scale = 1;
  bool accumulate = true;
};

// A norm takes x to y / sqrt(mean y^2 + epsilon) * (weight_offset + weight) + bias, where y is x in an RMS norm, and
// x less its mean in a centred one (LayerNorm).
struct NormKind {
  bool layer_norm = false;
  float weight_offset = 0;
};

// sum = residual + branch, and out = norm(sum). The residual stream is fp32 in every precision.
struct NormForward {
  Tensor out;       // T [tokens, n]
  Tensor rstd;      // fp32 [1, tokens]: 1 / sqrt(mean y^2 + epsilon)
  Tensor sum;       // fp32 [tokens, n]; may be `residual` itself
  Tensor residual;  // fp32 [tokens, n]
  Tensor branch;    // T [tokens, n], optional
  Tensor weight;    // fp32 [1, n]
  float epsilon = 0;
  Tensor bias;  // fp32 [1, n], optional
  NormKind kind;
};

// Adds the gradient that comes through the norm to the residual stream's.
struct NormBackward {
  Tensor residual_gradient;  // fp32 [tokens, n], +=
  Tensor branch_gradient;    // T [tokens, n], optional: the new residual_gradient, rounded. May be `out_gradient`
  Tensor weight_gradient;    // fp32 [1, n], optional, +=
  Tensor out_gradient;       // T [tokens, n]
  Tensor sum;                // fp32 [tokens, n], from the forward pass
  Tensor rstd;               // fp32 [1, tokens], from the forward pass
  Tensor weight;             // fp32 [1, n]
  NormKind kind;
};

// A norm of each run of n columns, off the residual stream: of each head of q or k, or of a whole branch. The bias's
// gradient, here as above, is SumRows of `out_gradient`.
struct HeadNormForward {
  Tensor out;     // T [tokens, groups * n]
  Tensor in;      // T [tokens, groups * n]
  Tensor weight;  // fp32 [1, n]
  Tensor bias;    // fp32 [1, n], optional
  float epsilon = 0;
  NormKind kind;
};

struct HeadNormBackward {
  Tensor in_gradient;      // T [tokens, groups * n]; may be `out_gradient`
  Tensor weight_gradient;  // fp32 [1, n], optional, +=
  Tensor out_gradient;     // T [tokens, groups * n]
  Tensor in;               // T [tokens, groups * n]
  Tensor weight;           // fp32 [1, n]
  float epsilon = 0;
  NormKind kind;
};

// Rotates the first D values of each head in place: for i < D/2, the pair (a, b) at i and i + D/2 becomes
// (a cos - b sin, b cos + a sin). The inverse, with -sin, is the backward pass.
struct Rotary {
  Tensor heads;      // T [tokens, heads * head_size]
  Tensor table;      // fp32 [positions, D]: D/2 cosines, then D/2 sines. D is even and at most head_size
  Tensor positions;  // int32 [1, tokens]
  int head_size = 0;
  bool inverse = false;
};

enum class Activation : uint8_t {
  kSilu,
  kGelu,           // x (1 + erf(x / sqrt 2)) / 2
  kGeluTanh,       // x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2
  kSigmoid,        // 1 / (1 + exp(-x))
  kClampedSwiglu,  // Always gated. See SwigluClamp.
};

// The clamped SwiGLU is g sigmoid(alpha g) (u + 1), where g = min(gate, limit) and u = clamp(up, -limit, limit). An
// input beyond the limit has no gradient, and one that equals it has.
struct SwigluClamp {
  float alpha = 0;
  float limit = 0;
};

// out = activation(gate) * up, or activation(gate) alone if `up` is left out.
struct ActivationForward {
  Tensor out;   // T [tokens, n]
  Tensor gate;  // T [tokens, n]
  Tensor up;    // T [tokens, n]
  Activation activation = Activation::kSilu;
  SwigluClamp clamp;
};

// Each gradient may overwrite the input that it belongs to, and that of `up` may overwrite `out_gradient`. `up` and its
// gradient are left out together.
struct ActivationBackward {
  Tensor gate_gradient;  // T [tokens, n]
  Tensor up_gradient;    // T [tokens, n]
  Tensor out_gradient;   // T [tokens, n]
  Tensor gate;           // T [tokens, n]
  Tensor up;             // T [tokens, n]
  Activation activation = Activation::kSilu;
  SwigluClamp clamp;
};

// A run of queries that sees two ranges of keys: all of a prefix (its prompt), and its own keys up to itself. The
// queries are the last `query_count` of the segment's own tokens; there are earlier ones only with a key-value cache.
// Logical positions, which a window counts in, run through the prefix and on through the segment's own keys.
struct Segment {
  int32_t query_begin = 0;  // Row of q and out.
  int32_t query_count = 0;  // At least 1.
  int32_t key_begin = 0;    // Row of k and v.
  int32_t key_count = 0;
  int32_t prefix_begin = 0;  // Row of k and v.
  int32_t prefix_count = 0;
  // How many segments directly after this one have exactly its keys as their prefix. A segment with followers has no
  // prefix itself.
  int32_t followers = 0;
};

// As a host tensor: int32 [1, 7 * segments].
Tensor fields_of(std::span<const Segment> segments);

// The tokens in one page of a key-value cache.
inline constexpr int32_t kPageTokens = 32;

// Where a key lies in a paged cache, given the row that a Segment names. Without a page table, that is the row.
constexpr int32_t paged_row(const int32_t* pages, int32_t row) {
  return pages == nullptr ? row : pages[row / kPageTokens] * kPageTokens + row % kPageTokens;
}

// What the forward and the backward pass of attention share. The segments' queries cover each row of q once.
struct Attention {
  Tensor q;                           // T [tokens, heads * head_size]
  Tensor k;                           // T [keys, kv_heads * head_size]
  Tensor v;                           // T [keys, kv_heads * head_size]
  std::span<const Segment> segments;  // In host memory; read before the call returns.
  Tensor device_segments;             // int32 [1, 7 * segments]: the same, in device memory
  int head_size = 0;
  // Query head h uses key-value head (h + head_offset) / group_size. The offset, below group_size, is not zero on a
  // rank whose first head is not the first of its group.
  int group_size = 1;
  int head_offset = 0;
  float scale = 1;
  float soft_cap = 0;  // If positive, a scaled score z becomes soft_cap * tanh(z / soft_cap).
  int window = 0;      // If positive, position i sees position j only when i - j < window.
  // int32 [1, n], optional, and only in the forward pass: the page table through which the segments name rows of k and
  // v
  Tensor pages;

  const int32_t* page_table() const { return pages.empty() ? nullptr : pages.row<const int32_t>(); }
  bool decodes() const { return q.rows == std::ssize(segments); }  // Each segment has one query.
};

struct AttentionForward {
  Tensor out;          // T [tokens, heads * head_size]
  Tensor log_sum_exp;  // fp32 [heads, tokens], natural logarithms
  Attention attention;
};

// Without a cache: each segment's own keys are its queries' rows, and each prefix is the segment that it follows.
struct AttentionBackward {
  Tensor q_gradient;    // T, like q
  Tensor k_gradient;    // T, like k
  Tensor v_gradient;    // T, like v
  Tensor scratch;       // fp32 [heads, tokens]
  Tensor out_gradient;  // T [tokens, heads * head_size]
  Tensor out;           // T, from the forward pass
  Tensor log_sum_exp;   // fp32, from the forward pass
  Attention attention;
};

// How a raw logit z counts: as scale * soft_cap * tanh(z / soft_cap) if the cap is positive, else as scale * z.
// `scale` is one over a temperature.
//
// What a softmax needs from this rank's share of the vocabulary. For each row: the largest logit m, the sum of
// exp(logit - m), the label's logit, which is 0 where the label is negative (another rank has it), and, for the
// entropy, the sum of (logit - m) exp(logit - m). An empty share gives -infinity, 0, 0 and 0.
struct LogitStatistics {
  enum Column : uint8_t { kLargest, kSumOfExponentials, kLabelLogit, kWeightedLogits, kColumns };

  Tensor out;     // fp32 [tokens, kColumns]
  Tensor logits;  // fp32 [tokens, share]
  Tensor labels;  // int32 [1, tokens], as columns of `logits`
  float soft_cap = 0;
  float scale = 1;
};

// The gradient of the raw logits, where that of the logits as they count is
// weights[t] * ([v == labels[t]] - exp(logits[t, v] - log_sum_exp[t]))
struct LogitGradient {
  Tensor out;          // T [tokens, share]; in fp32 it may be `logits` itself
  Tensor logits;       // fp32 [tokens, share]
  Tensor labels;       // int32 [1, tokens]
  Tensor log_sum_exp;  // fp32 [1, tokens], over the whole vocabulary
  Tensor weights;      // fp32 [1, tokens]: the loss's gradient with respect to each log-probability
  float soft_cap = 0;
  float scale = 1;
};

// out = the sum of in^2, accurate to about 1e-6 however long `in` is.
struct SumSquares {
  Tensor out;  // fp32 [1, 1]
  Tensor in;   // fp32 [rows, n]
};

// One AdamW update, with g = gradient_scale * gradient. It also sets the gradient to zero for the next step.
//   m = beta1 m + (1 - beta1) g;   v = beta2 v + (1 - beta2) g^2
//   w = w (1 - rate * weight_decay) - rate (m / correction1) / (sqrt(v / correction2) + epsilon)
struct AdamW {
  Tensor master;         // fp32 [1, n]: w
  Tensor first_moment;   // fp32 [1, n]: m
  Tensor second_moment;  // fp32 [1, n]: v
  Tensor gradient;       // fp32 [1, n]
  Tensor rounded;        // bf16 or fp16 [1, n], optional: the new w
  float gradient_scale = 1;
  float rate = 0;
  double beta1 = 0;  // Double, so that 1 - beta keeps all its digits.
  double beta2 = 0;
  float correction1 = 1;
  float correction2 = 1;
  float epsilon = 0;
  float weight_decay = 0;
};

// In sampling_operations.h.
struct SampleLogits;
struct FilterThresholds;
struct PenalizeRepeats;

// In lora_operations.h.
struct CopyBlocks;
struct LoraProject;
struct LoraInputGradient;
struct LoraGradients;

// In sink_operations.h.
struct MergeSinks;
struct SinkGradient;

// In divergence_operations.h.
struct DivergenceStatistics;
struct DivergenceGradient;

// In moment_operations.h.
struct MomentScales;
struct AdamW8;

// In delta_operations.h.
struct ConvolutionForward;
struct ConvolutionBackward;
struct DeltaRuleForward;
struct DeltaRuleBackward;

// In expert_operations.h.
struct Route;
struct RouteBackward;
struct Combine;
struct RouterUsage;
struct GroupedMatmul;
struct GroupedQuantisedMatmul;
struct GroupedGradient;
struct GroupedDropout;

}  // namespace preftune::op
