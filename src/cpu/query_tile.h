// How attention is cut into tiles.
//
// Each query head of each token takes one vector lane, so a softmax needs no sums across lanes. The heads that share a
// key-value head lie side by side. A tile then spans few tokens, and little of its work is lost to the causal mask.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backend/operations.h"
#include "base/range.h"

namespace preftune::cpu {

constexpr int64_t kTileQueries = 64;
constexpr int64_t kTileKeys = 64;

// Heads are padded with zeros to whole vectors on every target.
constexpr int64_t padded_head_size(const op::Attention& attention) { return round_up(attention.head_size, 16); }

// The query heads that use a key-value head.
inline Range query_heads(const op::Attention& attention, int64_t kv_head) {
  const Range group = Range{kv_head, kv_head + 1}.scaled(attention.group_size).shifted(-attention.head_offset);
  return intersect(group, {0, attention.q.cols / attention.head_size});
}

// Some of the queries of one segment that share a key-value head.
struct QueryTile {
  const op::Segment* segment = nullptr;
  int64_t kv_head = 0;
  Range heads;
  Range queries;  // Counts through the heads of each of the segment's tokens in turn.
};

// Ordered by key-value head.
std::vector<QueryTile> query_tiles(const op::Attention& attention);

// Where the heads of a tile lie in a tensor.
struct Places {
  int64_t count = 0;
  bool consecutive = false;  // The rows are, and the head is one.
  std::array<int32_t, std::max(kTileQueries, kTileKeys)> row;
  std::array<int32_t, std::max(kTileQueries, kTileKeys)> head;
};

// Consecutive keys, all in the prefix or all the segment's own.
struct KeyTile {
  Places places;
  int64_t position = 0;  // Of the first.
  bool masked = false;   // Some query does not see some key.
};

// The queries of a tile, and a walk through the keys that they see.
class TileWalk {
 public:
  TileWalk(const op::Attention& attention, const QueryTile& tile);

  const Places& queries() const { return queries_; }
  const int32_t* positions() const { return positions_.data(); }  // For each lane; spare lanes repeat the last.
  bool next(KeyTile& keys);                                       // False at the end.

 private:
  QueryTile tile_;
  const int32_t* pages_;
  int64_t window_;
  Places queries_;
  std::array<int32_t, kTileQueries> positions_;
  int64_t next_position_;
};

}  // namespace preftune::cpu
