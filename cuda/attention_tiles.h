// Shares the segments' rows among blocks. The table travels as a kernel argument, so a grid has no idle blocks however
// uneven the segments are, and nothing has to be copied to the device first.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/operations.h"

namespace preftune::cuda {

// What a block keeps while it walks over the other.
enum class Side : uint8_t { kQueries, kKeys };

// Block b works on head b % heads of tile b / heads, so blocks that read the same keys run at the same time.
struct TileTable {
  static constexpr int kCapacity = 256;  // Half of the 4 KiB that a kernel's arguments may take.

  unsigned blocks() const { return static_cast<unsigned>(first_tile[count]) * heads; }

  int heads;
  int tile_rows;
  int count;
  int32_t segment[kCapacity];
  int32_t first_tile[kCapacity + 1];
};

// One table for each launch. The segments with the longest walks come first, so that short ones fill the tail.
std::vector<TileTable> tile_tables(const op::Attention& attention, Side side, int tile_rows);

}  // namespace preftune::cuda
