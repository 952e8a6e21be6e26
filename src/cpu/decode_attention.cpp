// The heads of one token that share a key-value head are the few rows of a product with the keys. Their scores take
// little room, so all are kept, and the softmax has no running maximum.
#include "cpu/decode_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/few_rows.h"
#include "cpu/query_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decode_attention.cpp"
#include <hwy/foreach_target.h>

#include "cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kKeysAtOnce = op::kPageTokens;

// The rows that the query sees, as its segment names them, in its prefix and among its own.
std::array<Range, 2> visible_rows(const op::Segment& segment, int window) {
  const int64_t end = int64_t{segment.prefix_count} + segment.key_count;
  const Range seen{window > 0 ? end - window : 0, end};
  return {intersect(seen, {0, segment.prefix_count}).shifted(segment.prefix_begin),
          intersect(seen, {segment.prefix_count, end}).shifted(segment.key_begin - segment.prefix_count)};
}

// Turns dot products into probabilities, and returns the logarithm of their divisor. `dots` has room for whole vectors.
float softmax(float* dots, int64_t count, const op::Attention& attention) {
  const float cap = attention.soft_cap;
  const Vector scale = splat(cap > 0 ? attention.scale / cap : attention.scale);
  const Vector unseen = splat(-std::numeric_limits<float>::infinity());
  Vector largest = unseen;
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto seen = hn::FirstN(kFloats, std::min(count - i, kLanes));
    const Vector scaled = hn::IfThenElseZero(seen, load(dots + i)) * scale;
    const Vector score = hn::IfThenElse(seen, cap > 0 ? splat(cap) * tanh(scaled) : scaled, unseen);
    store(dots + i, score);
    largest = hn::Max(largest, score);
  }
  largest = hn::MaxOfLanes(kFloats, largest);
  Vector totals = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector weight = exp(load(dots + i) - largest);
    store(dots + i, weight);
    totals = totals + weight;
  }
  const float total = sum_of(totals);
  for (int64_t i = 0; i < count; i += kLanes) store(dots + i, load(dots + i) * splat(1 / total));
  return hn::GetLane(largest) + std::log(total);
}

// Those of `rows` that lie in the same page as the first, where they are stored.
Range first_piece(const int32_t* pages, Range rows) {
  if (rows.empty()) return {};
  const int64_t end = std::min(rows.end, round_up(rows.begin + 1, kKeysAtOnce));
  return Range{0, end - rows.begin}.shifted(op::paged_row(pages, static_cast<int32_t>(rows.begin)));
}

// body(piece, key, kv_head) for each head of a few rows at a time, so that memory is read in order of address. `key`
// counts the rows so far. Meanwhile the next rows are fetched.
template <class Body>
HWY_INLINE void for_pieces(const op::Attention& attention, const Tensor& heads, const std::array<Range, 2>& visible,
                           const Body& body) {
  const int64_t size = attention.head_size;
  const int64_t count = heads.cols / size;
  const int64_t bytes = heads.cols * size_of(heads.dtype);
  int64_t key = 0;
  for (Range rest : visible) {
    while (!rest.empty()) {
      const Range rows = first_piece(attention.page_table(), rest);
      rest.begin += rows.size();
      const Range next = first_piece(attention.page_table(), rest);
      for (int64_t head = 0; head < count; ++head) {
        const Range fetched = split(next.size(), count, head).shifted(next.begin);
        for (int64_t row = fetched.begin; row < fetched.end; ++row) {
          for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(heads.row<std::byte>(row) + at, 0, 2);
        }
        body(Tensor{heads.address(rows.begin, head * size), heads.dtype, rows.size(), size, heads.stride}, key, head);
      }
      key += rows.size();
    }
  }
}

// Values as rows of whole fp32 vectors: where they lie if they are that, and else in `spare`.
HWY_INLINE Tile widened(Tensor values, Tile spare) {
  if (values.cols == spare.stride && values.dtype == DType::kFp32) return {values.row<float>(), values.stride};
  if (values.cols == spare.stride && values.dtype == DType::kBf16) {
    for (int64_t key = 0; key < values.rows; ++key) {
      const uint16_t* bits = values.row<uint16_t>() + key * values.stride;
      for (int64_t i = 0; i < spare.stride; i += kLanes) store(spare[key] + i, load_bf16(bits + i));
    }
    return spare;
  }
  for (int64_t key = 0; key < values.rows; ++key) {
    for (int64_t i = 0; i < spare.stride; i += kLanes) store(spare[key] + i, load(row_of(values, key), i));
  }
  return spare;
}

// In floats, of which each part is whole cache lines.
int64_t room_for(const op::Attention& attention, int64_t kv_heads, int64_t keys) {
  const int64_t padded = padded_head_size(attention);
  const int64_t rows = round_up(attention.group_size, kProductRows);
  return kv_heads * (rows * (round_up(keys, 16) + padded) + packed_room(rows, padded)) + kKeysAtOnce * padded +
         spare_room(rows, padded);
}

void attend_once(const op::AttentionForward& op, const op::Segment& segment, Range kv_heads, float* memory) {
  const op::Attention& attention = op.attention;
  const int64_t size = attention.head_size;
  const int64_t padded = padded_head_size(attention);
  const int64_t token = segment.query_begin;
  const std::array<Range, 2> visible = visible_rows(segment, attention.window);
  const int64_t keys = visible[0].size() + visible[1].size();
  const auto heads_of = [&](int64_t group) { return query_heads(attention, kv_heads.begin + group); };

  // Each group has `rows` rows of scores and of sums.
  const int64_t groups = kv_heads.size();
  const int64_t rows = round_up(attention.group_size, kProductRows);
  const Tile scores{memory, round_up(keys, 16)};
  const Tile sums{scores[groups * rows], padded};
  const Tile values{sums[groups * rows], padded};
  const Tile packed{values[kKeysAtOnce], packed_room(rows, padded)};
  std::fill(sums.data, values.data, 0.0F);

  for (int64_t group = 0; group < groups; ++group) {
    const Range heads = heads_of(group);
    pack_few_rows(packed[group],
                  Tensor::dense(attention.q.address(token, heads.begin * size), op.out.dtype, heads.size(), size));
    std::fill(scores[group * rows + heads.size()], scores[(group + 1) * rows], 0.0F);
  }
  for_pieces(attention, attention.k.slice_cols(kv_heads.scaled(size)), visible,
             [&](const Tensor& k, int64_t key, int64_t group) HWY_ATTR {
               const Tensor dots{scores[group * rows] + key, DType::kFp32, heads_of(group).size(), k.rows,
                                 scores.stride};
               multiply_packed(dots, packed[group], k, false, packed[groups]);
             });
  for (int64_t group = 0; group < groups; ++group) {
    const Range heads = heads_of(group);
    for (int64_t i = 0; i < heads.size(); ++i) {
      op.log_sum_exp.row<float>(heads.begin + i)[token] = softmax(scores[group * rows + i], keys, attention);
    }
  }
  for_pieces(attention, attention.v.slice_cols(kv_heads.scaled(size)), visible,
             [&](const Tensor& v, int64_t key, int64_t group) HWY_ATTR {
               multiply<false>({sums[group * rows], padded}, {scores[group * rows] + key, scores.stride, 1},
                               widened(v, values), rows, padded, v.rows, true);
             });
  for (int64_t group = 0; group < groups; ++group) {
    const Range heads = heads_of(group);
    for (int64_t i = 0; i < heads.size(); ++i) {
      const Row out = row_of(op.out, token, Range{0, size}.shifted((heads.begin + i) * size));
      for (int64_t at = 0; at < size; at += kLanes) store(out, at, load(sums[group * rows + i] + at));
    }
  }
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(room_for);
HWY_EXPORT(attend_once);

void decode_attention(Workers& workers, const op::AttentionForward& op) {
  const op::Attention& attention = op.attention;
  if (op.out.empty()) return;
  const int64_t segments = std::ssize(attention.segments);
  const int64_t kv_heads = attention.k.cols / attention.head_size;
  // A segment's heads are shared out only so far as to give each thread a few tasks.
  const int64_t parts = std::min(kv_heads, ceil_div(4 * workers.threads - 3, segments));
  int64_t keys = 0;
  for (const op::Segment& segment : attention.segments) {
    keys = std::max(keys, int64_t{segment.prefix_count} + segment.key_count);
  }
  const int64_t room = HWY_DYNAMIC_DISPATCH(room_for)(attention, ceil_div(kv_heads, parts), keys);
  auto* const memory = workers.scratch.take<float>(workers.threads * room);
  workers.for_tasks(segments * parts, [&](int64_t task, int thread) {
    HWY_DYNAMIC_DISPATCH(attend_once)(op, attention.segments[task / parts], split(kv_heads, parts, task % parts),
                                      memory + thread * room);
  });
}

}  // namespace preftune::cpu
#endif
