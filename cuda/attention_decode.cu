// Attention with one query in each segment, without tensor cores. A block takes up to 8 query heads of
// one key-value head, and one share of the segment's keys. A team of lanes reads a key once for all those heads, and
// keeps a softmax of its own. The teams' results are merged in order, and then the shares'.
//
// Only the device reads the segments, so the launches stay the same while the keys grow.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/range.h"
#include "cuda/attention_decode.cuh"
#include "cuda/attention_kernels.h"

namespace preftune::cuda {
namespace {

constexpr int kThreads = 128;
// Of a head, in one lane. A team is at most a warp, so a head above 256 takes more, and leaves registers for fewer
// heads.
constexpr int kUsualColumns = 8;
constexpr int kWideColumns = 16;
constexpr int kMostHeads = 8;
constexpr int kMostShares = 64;
constexpr int kFewestKeysInShare = 128;
static_assert(kMaxAttentionHeadSize <= kLanes * kWideColumns);
static_assert(int64_t{kWantedBlocks} * kMostHeads * (kMaxAttentionHeadSize + 2) * sizeof(float) <= kScratchBytes);

struct DecodePlan {
  AttentionPlan attention;
  int kv_heads;
  int bundles;  // Blocks that share the heads of a group.
  int shares;
  int team_lanes;
  bool aligned;
  // With several shares: [segment, head, share, head_size + 2], the sums and then the largest score and the total.
  float* partial;

  __device__ float* partial_of(int64_t segment, int head, int share) const {
    return partial + ((segment * attention.heads + head) * shares + share) * (attention.head_size + 2);
  }
};

// The positions that a segment's query sees.
__device__ __forceinline__ KeyShares visible_keys(const DecodePlan& plan, const op::Segment& segment) {
  const int end = segment.prefix_count + segment.key_count;
  return {max(0, end - plan.attention.window), end, plan.shares, kFewestKeysInShare};
}

// A team's softmax for one head. A lane has its own columns of the query and of the sums.
template <int kColumns>
struct Head {
  template <class T, int kKeys>
  __device__ void add(float (&scores)[kKeys], const Vector<T, kColumns> (&values)[kKeys]) {
    const float before = largest;
#pragma unroll
    for (const float score : scores) largest = fmaxf(largest, score);
    const float kept = exp_of(before - largest);
    total *= kept;
#pragma unroll
    for (float& sum : sums.values) sum *= kept;
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const float weight = exp_of(scores[key] - largest);
      total += weight;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sums[i] += weight * static_cast<float>(values[key].elements[i]);
    }
  }

  Pack<kColumns> query;
  Pack<kColumns> sums{};
  float largest = kLowestScore;
  float total = 0;
};

// The scores of all heads and keys at once, so that their shuffles overlap.
template <class T, int kColumns, int kHeads, int kKeys>
__device__ __forceinline__ void score(float (&scores)[kHeads][kKeys], const DecodePlan& plan,
                                      const Head<kColumns> (&heads)[kHeads], const Vector<T, kColumns> (&keys)[kKeys]) {
  const auto for_each = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kHeads * kKeys; ++i) body(scores[i % kHeads][i / kHeads], i % kHeads, i / kHeads);
  };
  for_each([&](float& dot, int head, int key) {
    dot = 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) dot += heads[head].query[i] * static_cast<float>(keys[key].elements[i]);
  });
  for (int distance = plan.team_lanes / 2; distance > 0; distance /= 2) {
    for_each([&](float& dot, int, int) { dot += from_partner(dot, distance); });
  }
  if (plan.attention.capped) for_each([&](float& dot, int, int) { dot = tanhf(plan.attention.inner_scale * dot); });
  for_each([&](float& dot, int, int) { dot *= plan.attention.outer_scale; });
}

// Shared memory is [team, head, padded head size] of sums, and then [team, head, 2] of largest scores and totals.
constexpr size_t shared_bytes(int heads, int columns, int team_lanes) {
  return (kThreads * columns + 2 * kThreads / team_lanes) * heads * sizeof(float);
}

// Neighbouring blocks read the same keys, or other heads of the same rows.
template <class T, int kHeads, int kColumns>
__global__ void __launch_bounds__(kThreads)
    decode_share(DecodePlan plan, Results<T> results, Matrix<T> q, Matrix<T> k, Matrix<T> v) {
  // In flight, as registers allow.
  constexpr int kKeys = (kHeads == kMostHeads || sizeof(T) == 4 ? 2 : 4) * kUsualColumns / kColumns;
  const AttentionPlan& attention = plan.attention;
  const int share = blockIdx.y;
  const int kv_head = blockIdx.x / plan.bundles % plan.kv_heads;
  const int index = blockIdx.x / plan.bundles / plan.kv_heads;
  const op::Segment segment = attention.data[index];
  const KeyShares visible = visible_keys(plan, segment);
  const int group_begin = kv_head * attention.group_size - attention.head_offset;
  const int first_head = max(group_begin, 0) + static_cast<int>(blockIdx.x % plan.bundles) * kHeads;
  const int head_count = min(min(group_begin + attention.group_size, attention.heads) - first_head, kHeads);
  if (share >= visible.used || head_count <= 0) return;

  const int teams = kThreads / plan.team_lanes;
  const int team = threadIdx.x / plan.team_lanes;
  const int col = threadIdx.x % plan.team_lanes * kColumns;
  const auto load_head = [&](Matrix<T> from, int row, int head, bool wanted) {
    return load_first<kColumns>(from.at(row, attention.column(head) + col), wanted ? attention.head_size - col : 0,
                                plan.aligned);
  };
  Head<kColumns> heads[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const auto query = load_head(q, segment.query_begin, first_head + head, head < head_count);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) heads[head].query[i] = static_cast<float>(query.elements[i]);
  }

  const int end = visible.end_of(share);
  for (int first = visible.begin_of(share); first < end; first += kKeys * teams) {
    Vector<T, kColumns> keys[kKeys];
    Vector<T, kColumns> values[kKeys];
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const int at = first + key * teams + team;
      const int shift = at < segment.prefix_count ? segment.prefix_begin : segment.key_begin - segment.prefix_count;
      const int row = at < end ? op::paged_row(attention.pages, at + shift) : 0;
      keys[key] = load_head(k, row, kv_head, at < end);
      values[key] = load_head(v, row, kv_head, at < end);
    }
    float scores[kHeads][kKeys];
    score(scores, plan, heads, keys);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        if (first + key * teams + team >= end) scores[head][key] = -INFINITY;
      }
      heads[head].add(scores[head], values);
    }
  }

  float* const sums = dyn_smem<float>();
  auto* const statistics = reinterpret_cast<float2*>(sums + kThreads * kColumns * kHeads);
  const int padded = plan.team_lanes * kColumns;
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    store_anywhere(sums + (team * kHeads + head) * padded + col, heads[head].sums);
    if (col == 0) statistics[team * kHeads + head] = {heads[head].largest, heads[head].total};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < head_count * attention.head_size; i += kThreads) {
    const int head = i / attention.head_size;
    const int column = i % attention.head_size;
    const Merged merged = merge(teams, [&](int other) {
      const int at = other * kHeads + head;
      return Merged{statistics[at].x, statistics[at].y, sums[at * padded + column]};
    });
    if (plan.shares == 1) {
      results.write(attention, segment.query_begin, first_head + head, column, merged);
      continue;
    }
    float* const partial = plan.partial_of(index, first_head + head, share);
    partial[column] = merged.sum;
    if (column > 0) continue;
    partial[attention.head_size] = merged.largest;
    partial[attention.head_size + 1] = merged.total;
  }
}

// A block for each head of each segment, and a thread for each column.
template <class T>
__global__ void decode_merge(DecodePlan plan, Results<T> results) {
  const int size = plan.attention.head_size;
  const int head = blockIdx.x % plan.attention.heads;
  const int index = blockIdx.x / plan.attention.heads;
  const op::Segment segment = plan.attention.data[index];
  const Merged merged = merge(visible_keys(plan, segment).used, [&](int share) {
    const float* partial = plan.partial_of(index, head, share);
    return Merged{partial[size], partial[size + 1], partial[threadIdx.x]};
  });
  results.write(plan.attention, segment.query_begin, head, threadIdx.x, merged);
}

}  // namespace

void plain_decode(const op::AttentionForward& forward, const Context& context) {
  const op::Attention& attention = forward.attention;
  if (attention.q.empty()) return;
  const auto segments = static_cast<int64_t>(attention.segments.size());
  const bool wide = attention.head_size > kLanes * kUsualColumns;
  const int columns = wide ? kWideColumns : kUsualColumns;
  const int heads_at_once = wide || attention.group_size <= kMostHeads / 2 ? kMostHeads / 2 : kMostHeads;
  const auto kv_heads = static_cast<int>(attention.k.cols / attention.head_size);
  const auto bundles = static_cast<int>(ceil_div(attention.group_size, heads_at_once));
  const int64_t blocks = segments * kv_heads * bundles;
  const int64_t most_shares = std::min<int64_t>(kMostShares, ceil_div(attention.k.rows, kFewestKeysInShare));
  const DecodePlan plan{.attention = AttentionPlan(attention),
                        .kv_heads = kv_heads,
                        .bundles = bundles,
                        .shares = static_cast<int>(std::clamp<int64_t>(kWantedBlocks / blocks, 1, most_shares)),
                        .team_lanes = static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(attention.head_size, columns))),
                        .aligned = attention.head_size % columns == 0 &&
                                   rows_aligned(kUsualColumns, {attention.q, attention.k, attention.v}),
                        .partial = static_cast<float*>(context.scratch)};

  with_type(attention.q.dtype, [&]<class T>() {
    const Results<T> results{forward.out, forward.log_sum_exp};
    auto* kernel = decode_share<T, kMostHeads / 2, kUsualColumns>;
    if (heads_at_once == kMostHeads) kernel = decode_share<T, kMostHeads, kUsualColumns>;
    if (wide) kernel = decode_share<T, kMostHeads / 2, kWideColumns>;
    launch(kernel, dim3(blocks, plan.shares), kThreads, shared_bytes(heads_at_once, columns, plan.team_lanes),
           context.stream, plan, results, attention.q, attention.k, attention.v);
    if (plan.shares == 1) return;
    launch(decode_merge<T>, segments * plan.attention.heads, attention.head_size, 0, context.stream, plan, results);
  });
}

}  // namespace preftune::cuda
