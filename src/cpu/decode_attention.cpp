// The heads of one token that share a key-value head are the few rows of a product with the keys. Their scores take
// little room, so all are kept, and the softmax has no running maximum.
//
// A prompt that several segments share is read once for all of them, as a product with many rows. Each segment then
// attends to its own keys, and the two results are merged by their log-sum-exps.
#include "cpu/decode_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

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

HWY_INLINE void fetch(const Tensor& heads, Range rows) {
  const int64_t bytes = heads.cols * size_of(heads.dtype);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(heads.row<std::byte>(row) + at, 0, 2);
  }
}

// body(piece, key, kv_head) for each head of a few rows at a time, so that memory is read in order of address. `key`
// counts the rows so far. Meanwhile the next rows are fetched.
template <class Body>
HWY_INLINE void for_pieces(const op::Attention& attention, const Tensor& heads, const std::array<Range, 2>& visible,
                           const Body& body) {
  const int64_t size = attention.head_size;
  const int64_t count = heads.cols / size;
  int64_t key = 0;
  for (Range rest : visible) {
    while (!rest.empty()) {
      const Range rows = first_piece(attention.page_table(), rest);
      rest.begin += rows.size();
      const Range next = first_piece(attention.page_table(), rest);
      for (int64_t head = 0; head < count; ++head) {
        fetch(heads, split(next.size(), count, head).shifted(next.begin));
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

// `prefix` is null, or has the result for the segment's prefix, which is then not read.
void attend_once(const op::AttentionForward& op, const op::Segment& segment, const op::AttentionForward* prefix,
                 Range kv_heads, float* memory) {
  const op::Attention& attention = op.attention;
  const int64_t size = attention.head_size;
  const int64_t padded = padded_head_size(attention);
  const int64_t token = segment.query_begin;
  std::array<Range, 2> visible = visible_rows(segment, attention.window);
  if (prefix != nullptr) visible[0] = {};
  const int64_t keys = visible[0].size() + visible[1].size();
  const auto heads_of = [&](int64_t group) { return query_heads(attention, kv_heads.begin + group); };

  const Tensor all_keys = attention.k.slice_cols(kv_heads.scaled(size));
  const Tensor all_values = attention.v.slice_cols(kv_heads.scaled(size));
  const Range first = first_piece(attention.page_table(), visible[visible[0].empty() ? 1 : 0]);
  fetch(all_keys, first);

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
  for_pieces(attention, all_keys, visible, [&](const Tensor& k, int64_t key, int64_t group) HWY_ATTR {
    const Tensor dots{scores[group * rows] + key, DType::kFp32, heads_of(group).size(), k.rows, scores.stride};
    multiply_packed(dots, packed[group], k, false, packed[groups]);
  });
  fetch(all_values, first);
  for (int64_t group = 0; group < groups; ++group) {
    const Range heads = heads_of(group);
    for (int64_t i = 0; i < heads.size(); ++i) {
      op.log_sum_exp.row<float>(heads.begin + i)[token] = softmax(scores[group * rows + i], keys, attention);
    }
  }
  for_pieces(attention, all_values, visible, [&](const Tensor& v, int64_t key, int64_t group) HWY_ATTR {
    multiply<false>({sums[group * rows], padded}, {scores[group * rows] + key, scores.stride, 1}, widened(v, values),
                    rows, padded, v.rows, true);
  });
  for (int64_t group = 0; group < groups; ++group) {
    const Range heads = heads_of(group);
    for (int64_t i = 0; i < heads.size(); ++i) {
      const Range cols = Range{0, size}.shifted((heads.begin + i) * size);
      const Row out = row_of(op.out, token, cols);
      const float* own = sums[group * rows + i];
      if (prefix == nullptr) {
        for (int64_t at = 0; at < size; at += kLanes) store(out, at, load(own + at));
        continue;
      }
      float& log_sum_exp = op.log_sum_exp.row<float>(heads.begin + i)[token];
      const float of_prefix = prefix->log_sum_exp.row<float>(heads.begin + i)[token];
      const float largest = std::max(log_sum_exp, of_prefix);
      const float own_weight = std::exp(log_sum_exp - largest);
      const float prefix_weight = std::exp(of_prefix - largest);
      const float total = own_weight + prefix_weight;
      log_sum_exp = largest + std::log(total);
      const Row shared = row_of(prefix->out, token, cols);
      for (int64_t at = 0; at < size; at += kLanes)
        store(out, at, splat(own_weight / total) * load(own + at) + splat(prefix_weight / total) * load(shared, at));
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

namespace {

// A segment without keys of its own for each run of neighbours that see all of one prefix, if they fill a vector.
std::vector<op::Segment> shared_prefixes(const op::Attention& attention) {
  constexpr int64_t kFewestQueries = 8;
  constexpr int32_t kFewestKeys = 16;
  std::vector<op::Segment> runs;
  for (const op::Segment& segment : attention.segments) {
    const bool sees_all = attention.window == 0 || segment.prefix_count + segment.key_count <= attention.window;
    if (!sees_all || segment.prefix_count < kFewestKeys) continue;
    op::Segment* last = runs.empty() ? nullptr : &runs.back();
    if (last != nullptr && last->query_begin + last->query_count == segment.query_begin &&
        last->prefix_begin == segment.prefix_begin && last->prefix_count == segment.prefix_count) {
      ++last->query_count;
    } else {
      runs.push_back({segment.query_begin, 1, 0, 0, segment.prefix_begin, segment.prefix_count});
    }
  }
  std::erase_if(runs, [&](const op::Segment& run) {
    return run.query_count == 1 || int64_t{run.query_count} * attention.group_size < kFewestQueries;
  });
  return runs;
}

}  // namespace

void decode_attention(Workers& workers, const op::AttentionForward& op) {
  const op::Attention& attention = op.attention;
  if (op.out.empty()) return;
  const int64_t segments = std::ssize(attention.segments);
  const int64_t kv_heads = attention.k.cols / attention.head_size;
  const std::vector<op::Segment> runs = shared_prefixes(attention);
  std::vector<bool> is_shared(segments);  // By the query's row.
  for (const op::Segment& run : runs) std::fill_n(is_shared.begin() + run.query_begin, run.query_count, true);
  std::vector<float> results(runs.empty() ? 0 : op.out.size() + op.log_sum_exp.size());
  op::AttentionForward prefixes = op;
  if (!runs.empty()) {
    prefixes.out = Tensor::dense(results.data(), DType::kFp32, op.out.rows, op.out.cols);
    prefixes.log_sum_exp = Tensor::dense(&results[op.out.size()], DType::kFp32, op.log_sum_exp.rows, segments);
    prefixes.attention.segments = runs;
    attend_in_tiles(workers, prefixes);
  }

  // A segment's heads are shared out only so far as to give each thread a few tasks.
  const int64_t parts = std::min(kv_heads, ceil_div(4 * workers.threads - 3, segments));
  int64_t keys = 0;
  for (const op::Segment& segment : attention.segments) {
    keys = std::max(keys, int64_t{segment.prefix_count} + segment.key_count);
  }
  const int64_t room = HWY_DYNAMIC_DISPATCH(room_for)(attention, ceil_div(kv_heads, parts), keys);
  const ThreadMemory memory = workers.take_for_threads(room);
  workers.for_tasks(segments * parts, [&](int64_t task, int thread) {
    const op::Segment& segment = attention.segments[task / parts];
    HWY_DYNAMIC_DISPATCH(attend_once)(op, segment, is_shared[segment.query_begin] ? &prefixes : nullptr,
                                      split(kv_heads, parts, task % parts), memory[thread]);
  });
}

}  // namespace preftune::cpu
#endif
