// How a block finds its tile in a product of many experts. The host does not know how many rows each has, so the grid
// is as large as any split could need, and a block searches the offsets for its group, or finds that it has no tile.
#pragma once

#include <algorithm>

#include "backend/expert_operations.h"
#include "cuda/product_tile.cuh"

namespace preftune::cuda {

// The last of `count` groups for which start(group) <= index. The starts ascend, and the first is at most `index`.
template <class Start>
__device__ __forceinline__ int find_group(int count, int index, const Start& start) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (start(middle) <= index) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Neighbouring blocks go down this many tiles before they move across, so those that run together share their factors
// in the L2 cache.
inline constexpr int kBandTiles = 8;

// Gives `tile` the place of number `index` among down x across.
template <class Tiles, class Tile>
__device__ __forceinline__ void place_tile(Tile& tile, int index, int down, int across) {
  const int band = index / (kBandTiles * across) * kBandTiles;
  const int height = min(down - band, kBandTiles);
  index -= band * across;
  tile.first_row = (band + index % height) * Tiles::kRows;
  tile.first_col = index / height * Tiles::kCols;
}

// The grid of a product whose groups divide the rows of its left factor and of its result.
//
// A group with r rows before it and g groups before it starts at row r / Tiles::kRows + g of the grid, which leaves
// room for each group's last, partial tile and needs no running sum. With very few rows, as in decoding, it starts at
// row r, which makes the smaller grid.
template <class Tiles>
class GroupedRows {
 public:
  GroupedRows(const op::Groups& groups, const Tensor& out)
      : bounds_(groups.bounds()),
        count_(static_cast<int>(groups.count())),
        across_(static_cast<int>(ceil_div(out.cols, Tiles::kCols))),
        down_(static_cast<int>(std::min(out.rows / Tiles::kRows + count_, out.rows))),
        few_rows_(down_ == out.rows) {}

  unsigned blocks() const { return down_ * across_; }

  // Narrows the whole product to this block's tile, and returns its group, or -1 if it has no tile.
  template <class Tile>
  __device__ __forceinline__ int locate(Tile& tile) const {
    const int base = bounds_.data[0];
    const auto start = [&](int group) {
      const int before = bounds_.data[group] - base;
      return few_rows_ ? before : before / Tiles::kRows + group;
    };
    const auto block = static_cast<int>(blockIdx.x);
    const int group = find_group(count_, block / across_, start);
    const int first = bounds_.data[group];
    tile.m = bounds_.data[group + 1] - first;
    const int down = (tile.m + Tiles::kRows - 1) / Tiles::kRows;
    const int index = block - start(group) * across_;
    if (index >= down * across_) return -1;
    place_tile<Tiles>(tile, index, down, across_);
    tile.a.data = tile.a.at(first);
    tile.out.data = tile.out.at(first);
    return group;
  }

 private:
  Matrix<int32_t> bounds_;
  int count_;
  int across_;
  int down_;
  bool few_rows_;
};

// Whether rows are made of whole, aligned chunks of 16 bytes, as tensor cores want them.
inline bool in_chunks(const Tensor& tensor) { return tensor.cols % kChunk == 0 && rows_aligned(kChunk, {tensor}); }
inline bool in_chunks(const op::Stack& stack) { return in_chunks(stack.first) && stack.step % kChunk == 0; }

// Whether a product waits for its weights more than for its arithmetic, so that the tiles `Thin` suit it.
template <class Thin>
bool is_thin(const op::Groups& groups, const Tensor& out) {
  return groups.mean_rows(out.rows) <= Thin::kRows || out.cols <= Thin::kCols;
}

}  // namespace preftune::cuda
