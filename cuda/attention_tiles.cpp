#include "cuda/attention_tiles.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>

#include "base/error.h"
#include "base/range.h"

namespace preftune::cuda {
namespace {

int64_t longest_walk(std::span<const op::Segment> segments, size_t index, Side side) {
  const op::Segment& segment = segments[index];
  if (side == Side::kQueries) return int64_t{segment.prefix_count} + segment.key_count;
  int64_t queries = 0;
  for (const op::Segment& run : segments.subspan(index, 1 + segment.followers)) queries += run.query_count;
  return queries;
}

}  // namespace

std::vector<TileTable> tile_tables(const op::Attention& attention, Side side, int tile_rows) {
  const auto heads = static_cast<int>((side == Side::kQueries ? attention.q : attention.k).cols / attention.head_size);
  if (heads == 0) return {};

  const std::span<const op::Segment> segments = attention.segments;
  std::vector<int64_t> walks(segments.size());
  for (size_t index = 0; index < segments.size(); ++index) walks[index] = longest_walk(segments, index, side);
  std::vector<int32_t> order(segments.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int32_t index) { return walks[index]; });

  std::vector<TileTable> tables;
  for (const int32_t index : order) {
    if (tables.empty() || tables.back().count == TileTable::kCapacity) {
      tables.push_back({.heads = heads, .tile_rows = tile_rows});
    }
    TileTable& table = tables.back();
    const int64_t tiles = table.first_tile[table.count] + ceil_div(segments[index].query_count, tile_rows);
    require(tiles * heads <= INT32_MAX, "attention's blocks fit one grid");
    table.segment[table.count] = index;
    table.first_tile[++table.count] = static_cast<int32_t>(tiles);
  }
  return tables;
}

}  // namespace preftune::cuda
