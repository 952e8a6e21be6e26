// Which queries meet which keys. A block keeps a tile of one side and walks over all that it can see of the other.
// Both sides are counted in logical positions, where the two ranges of keys are one and the mask is simply
// 0 <= query - key < window.
#pragma once

#include <algorithm>
#include <numbers>

#include "backend/operations.h"
#include "cuda/attention_kernels.h"
#include "cuda/attention_tiles.h"
#include "cuda/device.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {

// An op::Attention without its tensors, as a kernel takes it.
struct AttentionPlan {
  explicit AttentionPlan(const op::Attention& attention)
      : data(attention.device_segments.row<const op::Segment>()),
        pages(attention.page_table()),
        heads(static_cast<int>(attention.q.cols / attention.head_size)),
        head_size(attention.head_size),
        group_size(attention.group_size),
        head_offset(attention.head_offset),
        window(attention.window > 0 ? std::min(attention.window, kMaxAttentionPositions) : kMaxAttentionPositions),
        scale(attention.scale),
        capped(attention.soft_cap > 0),
        inner_scale(capped ? attention.scale / attention.soft_cap : 0),
        outer_scale(capped ? attention.soft_cap : attention.scale) {}

  __device__ int column(int head) const { return head * head_size; }
  __device__ int key_column(int query_head) const { return column((query_head + head_offset) / group_size); }

  const op::Segment* data;
  const int32_t* pages;  // Null unless the keys are in a cache.
  int heads;
  int head_size;
  int group_size;
  int head_offset;
  int window;
  float scale;
  // A product x has the score outer_scale * tanh(inner_scale * x) if it is capped, and else outer_scale * x.
  bool capped;
  float inner_scale;
  float outer_scale;
};

// This block's entry in the table.
struct BlockPlace {
  __device__ explicit BlockPlace(const TileTable& table)
      : head(blockIdx.x % table.heads), tile(blockIdx.x / table.heads) {
    int low = 0;
    for (int high = table.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (table.first_tile[middle] <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    segment = table.segment[low];
    tile -= table.first_tile[low];
  }

  int head;
  int tile;  // Within the segment.
  int segment;
};

// Tiles are cut from the segment's end. So the longest walk starts first, and the tile that is not full has the
// shortest.
struct QueryTile {
  __device__ QueryTile(const AttentionPlan& plan, const TileTable& table) {
    const BlockPlace place(table);
    const op::Segment segment = plan.data[place.segment];
    const int end = segment.query_count - place.tile * table.tile_rows;
    head = place.head;
    count = min(end, table.tile_rows);
    row = segment.query_begin + end - count;
    key_end = segment.prefix_count + segment.key_count - segment.query_count + end;
    position = key_end - count;
    key_begin = max(0, position - plan.window + 1);
    prefix_count_ = segment.prefix_count;
    prefix_shift_ = segment.prefix_begin;
    own_shift_ = segment.key_begin - segment.prefix_count;
  }

  // The row of k and v for a position, before any page table.
  __device__ int key_row(int key) const { return key + (key < prefix_count_ ? prefix_shift_ : own_shift_); }

  int head;
  int count;
  int row;  // Of the first query, as is the position.
  int position;
  int key_begin;  // The positions that any of the queries sees.
  int key_end;

 private:
  int prefix_count_;
  int prefix_shift_;
  int own_shift_;
};

// Positions on this side start at the segment's first own key.
struct KeyTile {
  __device__ KeyTile(const AttentionPlan& plan, const TileTable& table) {
    const BlockPlace place(table);
    segment = plan.data + place.segment;
    head = place.head;
    position = place.tile * table.tile_rows;
    count = min(segment->key_count - position, table.tile_rows);
    row = segment->key_begin + position;
  }

  const op::Segment* segment;
  int head;  // A key-value head.
  int count;
  int row;  // Of the first key, as is the position.
  int position;
};

// The queries that see a key tile, a step at a time: for each head of the group, the segment's and then each
// follower's. A step stays within one of these runs.
class QueryWalk {
 public:
  __device__ QueryWalk(const AttentionPlan& plan, const KeyTile& keys)
      : head(max(0, keys.head * plan.group_size - plan.head_offset)),
        head_end_(min(plan.heads, (keys.head + 1) * plan.group_size - plan.head_offset)) {
    enter_run(plan, keys);
  }

  __device__ bool done() const { return head >= head_end_; }

  __device__ void advance(const AttentionPlan& plan, const KeyTile& keys, int step) {
    row += step;
    position += step;
    remaining -= step;
    if (remaining > 0) return;
    ++run_;
    enter_run(plan, keys);
  }

  int head;
  int row = 0;  // Of the step's first query, as is the position.
  int position = 0;
  int remaining = 0;  // In this run, this step's included.

 private:
  __device__ void enter_run(const AttentionPlan& plan, const KeyTile& keys) {
    const int horizon = keys.position + keys.count - 1 + plan.window;  // The first position that sees none of the keys.
    // All followers start at one position, so a window hides either all of them or none.
    if (run_ > keys.segment->followers || (run_ > 0 && horizon <= keys.segment->key_count)) {
      run_ = 0;
      ++head;
    }
    const op::Segment& run = keys.segment[run_];
    const int skipped = run_ == 0 ? keys.position : 0;
    position = run_ == 0 ? keys.position : keys.segment->key_count;
    row = run.query_begin + skipped;
    remaining = min(run.query_count - skipped, horizon - position);
  }

  int head_end_;
  int run_ = 0;
};

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// A running maximum starts here. From -infinity, a row that has seen no key yet would give exp(NaN).
inline constexpr float kLowestScore = -3e38F;

}  // namespace preftune::cuda
