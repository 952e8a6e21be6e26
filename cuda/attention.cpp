#include "cuda/attention.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "base/error.h"
#include "cuda/attention_kernels.h"
#include "cuda/operands.h"

namespace preftune::cuda {
namespace {

bool inside(int64_t begin, int64_t count, int64_t rows) { return begin >= 0 && count >= 0 && begin + count <= rows; }

// The kernels trust all this, and a stray access on a GPU is reported late or never.
void check_operands(const op::Attention& attention, const Tensor& out, const Tensor& log_sum_exp) {
  const int head_size = attention.head_size;
  if (head_size > kMaxAttentionHeadSize) {
    throw InputError("the model's head size is {}, but attention on a GPU takes at most {}. Use --device cpu.",
                     head_size, kMaxAttentionHeadSize);
  }
  require(head_size > 0 && attention.q.cols % head_size == 0 && attention.k.cols % head_size == 0,
          "queries and keys are whole heads");
  const int64_t heads = attention.q.cols / head_size;
  require(attention.head_offset >= 0 && attention.head_offset < attention.group_size &&
              (heads == 0 || (heads - 1 + attention.head_offset) / attention.group_size < attention.k.cols / head_size),
          "each query head has a key-value head");
  expect_shape(attention.q, {out});
  expect_shape(attention.k, {attention.v});
  require(heads == 0 || (log_sum_exp.rows == heads && log_sum_exp.cols == attention.q.rows),
          "log_sum_exp is [heads, tokens]");
  expect_type(attention.device_segments, DType::kInt32);
  require(attention.device_segments.bytes() == static_cast<int64_t>(attention.segments.size_bytes()),
          "the device has all the segments");
  const int64_t keys = attention.pages.empty() ? attention.k.rows : attention.pages.cols * op::kPageTokens;
  for (const op::Segment& segment : attention.segments) {
    require(inside(segment.query_begin, segment.query_count, attention.q.rows) &&
                inside(segment.key_begin, segment.key_count, keys) &&
                inside(segment.prefix_begin, segment.prefix_count, keys),
            "a segment lies within its tensors");
    require(segment.query_count <= segment.key_count &&
                int64_t{segment.prefix_count} + segment.key_count < kMaxAttentionPositions,
            "each of a segment's queries has a position");
  }
}

bool has_work(const op::Attention& attention) {
  return !attention.segments.empty() && !(attention.q.empty() && attention.k.empty());
}

// The flash kernels move 16 bytes at a time, and keep a row's stride in bytes in 32 bits.
bool flash_can_address(std::initializer_list<Tensor> tensors) {
  return rows_aligned(kChunk, tensors) &&
         std::ranges::all_of(tensors, [](const Tensor& tensor) { return std::in_range<uint32_t>(2 * tensor.stride); });
}

// They also look for the largest score before they scale it, which takes a positive scale.
bool suits_tensor_cores(const op::Attention& attention, const AttentionLimits& limits,
                        std::initializer_list<Tensor> others) {
  const DType dtype = attention.k.dtype;
  if (attention.head_size > 256 && limits.shared_bytes < kSharedBytesAfterTuring) return false;
  return (dtype == DType::kFp16 || (dtype == DType::kBf16 && limits.compute_capability >= 80)) && attention.scale > 0 &&
         attention.head_size % kChunk == 0 && flash_can_address({attention.q, attention.k, attention.v}) &&
         flash_can_address(others);
}

}  // namespace

void check_attention(const op::AttentionForward& forward) {
  if (has_work(forward.attention)) check_operands(forward.attention, forward.out, forward.log_sum_exp);
}

void check_attention(const op::AttentionBackward& backward) {
  const op::Attention& attention = backward.attention;
  check_operands(attention, backward.out, backward.log_sum_exp);
  expect_shape(attention.q, {backward.q_gradient, backward.out_gradient});
  expect_shape(attention.k, {backward.k_gradient, backward.v_gradient});
  expect_shape(backward.log_sum_exp, {backward.scratch});
  const auto count = static_cast<int64_t>(attention.segments.size());
  for (int64_t index = 0; index < count; ++index) {
    const op::Segment& segment = attention.segments[index];
    require(attention.pages.empty() && segment.key_count == segment.query_count &&
                inside(index + 1, segment.followers, count),
            "the backward pass has no cache, and all of a segment's followers");
  }
}

void attention_forward(const op::AttentionForward& forward, const AttentionLimits& limits, const Context& context) {
  if (!has_work(forward.attention)) return;
  check_attention(forward);
  const bool on_tensor_cores = suits_tensor_cores(forward.attention, limits, {forward.out});
  if (forward.attention.decodes()) {
    if (on_tensor_cores && forward.attention.group_size <= kDecodeRows) return flash_decode(forward, limits, context);
    plain_decode(forward, context);
  } else if (on_tensor_cores) {
    flash_forward(forward, limits, context.stream);
  } else {
    plain_attention_forward(forward, context.stream);
  }
}

void attention_backward(const op::AttentionBackward& backward, const AttentionLimits& limits, cudaStream_t stream) {
  const op::Attention& attention = backward.attention;
  if (!has_work(attention)) return;
  check_attention(backward);

  if (suits_tensor_cores(
          attention, limits,
          {backward.q_gradient, backward.k_gradient, backward.v_gradient, backward.out_gradient, backward.out})) {
    flash_query_gradient(backward, limits, stream);
    flash_key_gradient(backward, limits, stream);
  } else {
    plain_attention_backward(backward, stream);
  }
}

}  // namespace preftune::cuda
