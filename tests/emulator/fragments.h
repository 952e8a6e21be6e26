// Which element of a matrix each lane of a warp holds, for mma and ldmatrix. Of 16-bit elements, number i is in
// register i / 2, in the low half if i is even.
#pragma once

namespace preftune::emulator {

struct Position {
  int row;
  int col;
};

// mma.m16n8k16 computes C [16, 8] += A [16, 16] B [16, 8]. The first half of its A and B are those of mma.m16n8k8.
constexpr Position a_position(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }
constexpr Position b_position(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr Position c_position(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// ldmatrix.x4 reads 32 rows of 8 elements, row r from the address that lane r gives.
constexpr Position ldmatrix_position(int lane, int i, bool transposed) {
  const int first_row = i / 2 * 8;
  const int down = lane / 4;
  const int across = lane % 4 * 2 + i % 2;
  return transposed ? Position{first_row + across, down} : Position{first_row + down, across};
}

}  // namespace preftune::emulator
