#include "cpu/query_tile.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace preftune::cpu {

std::vector<QueryTile> query_tiles(const op::Attention& attention) {
  require(attention.head_size > 0 && attention.head_size % 2 == 0, "the head size is even");
  std::vector<QueryTile> tiles;
  for (int64_t kv_head = 0; kv_head < attention.k.cols / attention.head_size; ++kv_head) {
    const Range heads = query_heads(attention, kv_head);
    for (const op::Segment& segment : attention.segments) {
      const int64_t count = segment.query_count * heads.size();
      for (int64_t begin = 0; begin < count; begin += kTileQueries) {
        tiles.push_back({&segment, kv_head, heads, {begin, std::min(count, begin + kTileQueries)}});
      }
    }
  }
  return tiles;
}

TileWalk::TileWalk(const op::Attention& attention, const QueryTile& tile)
    : tile_(tile),
      pages_(attention.page_table()),
      window_(attention.window > 0 ? attention.window : std::numeric_limits<int32_t>::max()) {
  const op::Segment& segment = *tile.segment;
  queries_.count = tile.queries.size();
  for (int64_t lane = 0; lane < kTileQueries; ++lane) {
    const int64_t query = std::min(tile.queries.begin + lane, tile.queries.end - 1);
    const int64_t token = query / tile.heads.size();
    queries_.row[lane] = segment.query_begin + token;
    queries_.head[lane] = tile.heads.begin + query % tile.heads.size();
    positions_[lane] =
        segment.prefix_count + (segment.key_count == 0 ? -1 : segment.key_count - segment.query_count + token);
  }
  next_position_ = std::max<int64_t>(0, positions_.front() - window_ + 1);
}

bool TileWalk::next(KeyTile& keys) {
  const op::Segment& segment = *tile_.segment;
  const int64_t begin = next_position_;
  const bool in_prefix = begin < segment.prefix_count;
  const int64_t end = std::min<int64_t>(begin + kTileKeys, in_prefix ? segment.prefix_count : positions_.back() + 1);
  if (begin == end) return false;

  const int64_t row = in_prefix ? segment.prefix_begin + begin : segment.key_begin + begin - segment.prefix_count;
  keys.places.count = end - begin;
  keys.places.consecutive = true;
  for (int64_t i = 0; i < end - begin; ++i) {
    keys.places.row[i] = op::paged_row(pages_, static_cast<int32_t>(row + i));
    keys.places.head[i] = tile_.kv_head;
    keys.places.consecutive &= keys.places.row[i] == keys.places.row[0] + i;
  }
  keys.position = begin;
  keys.masked = end - 1 > positions_.front() || positions_.back() - begin >= window_;
  next_position_ = end;
  return true;
}

}  // namespace preftune::cpu
