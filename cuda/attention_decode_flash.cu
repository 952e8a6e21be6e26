// Attention with one query in each segment, on tensor cores. Neighbouring segments with the same prefix are a run, and
// a block takes a share of that prefix for all their query heads of one key-value head. So a prompt is read once for
// as many of its samples as a block has rows for. Other blocks take a segment's own keys, and a second kernel merges.
//
// Only the device reads the segments, so the launches stay the same while the keys grow and the runs change.
#include <algorithm>

#include "base/range.h"
#include "cuda/attention_decode.cuh"
#include "cuda/attention_flash.cuh"
#include "cuda/attention_kernels.h"

namespace preftune::cuda {
namespace {

constexpr int kMostShares = 32;
// A share of a prefix leaves a result for each of the run's segments, so it must have more keys to be worth that.
constexpr int kFewestOwnKeys = 128;
constexpr int kFewestPrefixKeys = 256;

template <int kHeadSize, bool kCompact>
struct DecodeShape : HeadShape<kHeadSize> {
  static constexpr int kParts = kHeadSize == 512 ? 2 : 1;
  static constexpr int kCols = kHeadSize / kParts;
  static constexpr int kSlabs = 1;
  static constexpr int kRows = kDecodeRows;
  static constexpr int kStep = kHeadSize <= 128 ? 64 : kCompact || kHeadSize == 512 ? 16 : 32;
  static constexpr int kThreads = kRows / 16 * kParts * kLanes;
  static constexpr int kSharedBytes = (kRows + 2 * kStep) * HeadShape<kHeadSize>::kRowBytes;
};

// Of one launch, which takes some of the segments.
struct FlashDecodePlan {
  __device__ float* partial_of(int segment, int head, int slot) const {
    return partial + ((int64_t{segment} * attention.heads + head) * (own_shares + prefix_shares) + slot) * width();
  }
  __device__ int width() const { return attention.head_size + 2; }
  __device__ int first_visible(const op::Segment& segment) const {
    return max(0, segment.prefix_count + segment.key_count - attention.window);
  }
  // Its own keys, by their positions.
  __device__ KeyShares own_keys(const op::Segment& segment) const {
    return {max(segment.prefix_count, first_visible(segment)), segment.prefix_count + segment.key_count, own_shares,
            kFewestOwnKeys};
  }

  AttentionPlan attention;
  int segments;
  int kv_heads;
  int own_shares;     // Each segment has so many blocks for its own keys, and as many for its run's prefix.
  int prefix_shares;  // The most of one run.
  // [segment, head, own_shares + prefix_shares, width()]: the sums, and then the largest score and the total.
  float* partial;
};

// The run that a segment is in. None crosses a multiple of the most segments that a block has rows for.
struct Run {
  __device__ Run(const FlashDecodePlan& plan, int index) : first(index), end(index + 1) {
    const op::Segment* const all = plan.attention.data;
    const int longest = kDecodeRows / plan.attention.group_size;
    const auto shares_prefix = [&](int other) {
      return all[other].prefix_begin == all[index].prefix_begin && all[other].prefix_count == all[index].prefix_count;
    };
    while (first % longest != 0 && shares_prefix(first - 1)) --first;
    while (end % longest != 0 && end < plan.segments && shares_prefix(end)) ++end;
  }

  // What any of its segments sees of the prefix.
  __device__ KeyShares prefix(const FlashDecodePlan& plan) const {
    int begin = kMaxAttentionPositions;
    for (int i = first; i < end; ++i) begin = min(begin, plan.first_visible(plan.attention.data[i]));
    return {begin, plan.attention.data[first].prefix_count, min(plan.prefix_shares, (end - first) * plan.own_shares),
            kFewestPrefixKeys};
  }

  int first;
  int end;
};

// A block's keys, and the segments whose queries meet them. The grid is [segments * kv_heads, own_shares, 2].
struct Share {
  __device__ explicit Share(const FlashDecodePlan& plan) {
    const int index = static_cast<int>(blockIdx.x) / plan.kv_heads;
    const op::Segment segment = plan.attention.data[index];
    int share = static_cast<int>(blockIdx.y);
    KeyShares keys = plan.own_keys(segment);
    first = index;
    slot = share;
    shift = segment.key_begin - segment.prefix_count;
    if (blockIdx.z == 0) {  // The longer walks start first.
      const Run run(plan, index);
      first = run.first;
      count = run.end - run.first;
      share = share * count + index - first;
      keys = run.prefix(plan);
      slot = plan.own_shares + share;
      shift = segment.prefix_begin;
    }
    if (share >= keys.used) return;
    begin = keys.begin_of(share);
    end = keys.end_of(share);
  }

  int first;
  int count = 1;
  int slot;
  int shift;  // From a position to its row of k and v, before any page table.
  int begin = 0;
  int end = 0;
};

// Row r of a block is head r % group_size of the group, in segment r / group_size of the share.
template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    flash_decode_kernel(FlashDecodePlan plan, Matrix<T> q, Matrix<T> k, Matrix<T> v) {
  using Scores = Fragments<1, Shape::kStep>;
  const AttentionPlan& attention = plan.attention;
  const Share share(plan);
  if (share.begin == share.end) return;
  T* const q_tile = dyn_smem<T, Shape::kSharedBytes>();
  T* const k_tile = q_tile + Shape::kRows * Shape::kStride;
  T* const v_tile = k_tile + Shape::kStep * Shape::kStride;
  const int warp = warp_index();
  const int warp_row = warp / Shape::kParts * 16;
  const int warp_col = warp % Shape::kParts * Shape::kCols;
  const int kv_head = static_cast<int>(blockIdx.x) % plan.kv_heads;
  const int rows = share.count * attention.group_size;
  const auto segment_of = [&](int row) { return share.first + min(row, rows - 1) / attention.group_size; };
  const auto head_of = [&](int row) {
    return kv_head * attention.group_size - attention.head_offset + row % attention.group_size;
  };
  const auto is_query = [&](int row) { return row < rows && head_of(row) >= 0 && head_of(row) < attention.heads; };

  each_chunk<Shape, Shape::kRows>([&](int row, int first_col) {
    const int col = first_col + own_chunk();
    cp_async<16>(q_tile + row * Shape::kStride + col,
                 q.at(attention.data[segment_of(row)].query_begin, attention.column(head_of(row)) + col),
                 is_query(row) && col < attention.head_size);
  });
  const auto load_keys = [&](T* tile, Matrix<T> from, int first) {
    const auto source_row = [&](int row) {
      return op::paged_row(attention.pages, min(first + row, share.end - 1) + share.shift);
    };
    gather_tile<Shape, Shape::kStep>(tile, share.end - first, attention.head_size, from, source_row,
                                     attention.column(kv_head));
    cp_commit();
  };
  load_keys(k_tile, k, share.begin);
  load_keys(v_tile, v, share.begin);

  int first_visible[2];
#pragma unroll
  for (int r = 0; r < 2; ++r)
    first_visible[r] = plan.first_visible(attention.data[segment_of(warp_row + Scores::row(r))]);
  RunningSoftmax<Shape> softmax(attention);
  const bool active = warp_row < rows;
  // Waits for the other tile, and fills this one again, which all warps have then used.
  const auto refill = [&](T* tile, Matrix<T> from, int first) {
    cp_wait<0>();
    __syncthreads();
    if (first < share.end) load_keys(tile, from, first);
  };
  cp_wait<1>();
  __syncthreads();
  for (int first = share.begin; first < share.end; first += Shape::kStep) {
    Scores scores;
    if (active) add_products<Shape>(scores, q_tile + warp_row * Shape::kStride, k_tile);
    refill(k_tile, k, first + Shape::kStep);
    if (active) {
      scores.each([&](float& score, int r, int c) {
        const int key = first + Scores::col(c);
        if (attention.capped) score = tanhf(attention.inner_scale * score);
        if (key < first_visible[r] || key >= share.end) score = -INFINITY;
      });
      softmax.add(scores, v_tile + warp_col);
    }
    refill(v_tile, v, first + Shape::kStep);
  }
  if (!active) return;

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = warp_row + Scores::row(r);
    const float total = quad_sum(softmax.total[r]);
    if (!is_query(row)) continue;
    float* const partial = plan.partial_of(segment_of(row), head_of(row), share.slot);
#pragma unroll
    for (int c = 0; c < Shape::kCols / kQuad; c += 2) {
      const int col = warp_col + Scores::col(c);
      if (col < attention.head_size) store(partial + col, Pack<2>{softmax.sums(r, c), softmax.sums(r, c + 1)});
    }
    if (warp_col == 0 && threadIdx.x % kQuad == 0)
      store(partial + attention.head_size, Pack<2>{softmax.largest[r] * (1 / kLog2E), total});
  }
}

// A block for each head of each segment, and a thread for each column.
template <class T>
__global__ void flash_decode_merge(FlashDecodePlan plan, Results<T> results) {
  const int size = plan.attention.head_size;
  const int head = static_cast<int>(blockIdx.x) % plan.attention.heads;
  const int index = static_cast<int>(blockIdx.x) / plan.attention.heads;
  const op::Segment segment = plan.attention.data[index];
  const int own = plan.own_keys(segment).used;
  const Merged merged = merge(own + Run(plan, index).prefix(plan).used, [&](int share) {
    const float* partial = plan.partial_of(index, head, share < own ? share : plan.own_shares + share - own);
    return Merged{partial[size], partial[size + 1], partial[threadIdx.x]};
  });
  results.write(plan.attention, segment.query_begin, head, static_cast<int>(threadIdx.x), merged);
}

}  // namespace

void flash_decode(const op::AttentionForward& forward, const AttentionLimits& limits, const Context& context) {
  constexpr int64_t kLeastPrefixShares = 2;
  const op::Attention& attention = forward.attention;
  if (attention.q.empty()) return;
  FlashDecodePlan plan{.attention = AttentionPlan(attention),
                       .segments = 0,
                       .kv_heads = static_cast<int>(attention.k.cols / attention.head_size),
                       .own_shares = 1,
                       .prefix_shares = 1,
                       .partial = static_cast<float*>(context.scratch)};
  const int64_t all = std::ssize(attention.segments);
  const int64_t slots = kScratchBytes / (plan.attention.heads * (attention.head_size + 2) * size_of(DType::kFp32));
  const int64_t at_once = ceil_div(all, ceil_div(all, slots / (1 + kLeastPrefixShares)));
  const int64_t most_shares = std::min<int64_t>(kMostShares, ceil_div(attention.k.rows, kFewestOwnKeys));
  plan.own_shares = static_cast<int>(
      std::clamp<int64_t>(std::min(kWantedBlocks / (at_once * plan.kv_heads), slots / at_once / 2), 1, most_shares));
  plan.prefix_shares = static_cast<int>(std::min<int64_t>(kMostShares, slots / at_once - plan.own_shares));

  with_shape<DecodeShape>(attention, limits, [&]<class T, class Shape>() {
    for (int64_t first = 0; first < all; first += at_once, plan.attention.data += at_once) {
      plan.segments = static_cast<int>(std::min(at_once, all - first));
      launch(flash_decode_kernel<T, Shape>, dim3(plan.segments * plan.kv_heads, plan.own_shares, 2), Shape::kThreads,
             Shape::kSharedBytes, context.stream, plan, attention.q, attention.k, attention.v);
      launch(flash_decode_merge<T>, plan.segments * plan.attention.heads, attention.head_size, 0, context.stream, plan,
             Results<T>{forward.out, forward.log_sum_exp});
    }
  });
}

}  // namespace preftune::cuda
