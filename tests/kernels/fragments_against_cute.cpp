// The emulator's fragment layouts against NVIDIA's own account of them, in CUTLASS.
#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "emulator/fragments.h"

namespace preftune::emulator {
namespace {

// CuTe numbers the elements of A and C down their columns, and those of B along its rows.
template <class Instruction>
void expect_mma_layouts(int depth) {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < depth / 2; ++i) {
      const Position a = a_position(lane, i);
      EXPECT_EQ(a.row + 16 * a.col, int{typename Traits::ALayout{}(lane, i)}) << "A, lane " << lane << ", " << i;
    }
    for (int i = 0; i < depth / 4; ++i) {
      const Position b = b_position(lane, i);
      EXPECT_EQ(b.col + 8 * b.row, int{typename Traits::BLayout{}(lane, i)}) << "B, lane " << lane << ", " << i;
    }
    for (int i = 0; i < 4; ++i) {
      const Position c = c_position(lane, i);
      EXPECT_EQ(c.row + 16 * c.col, int{typename Traits::CLayout{}(lane, i)}) << "C, lane " << lane << ", " << i;
    }
  }
}

// Both of CuTe's layouts map a lane and a bit to a bit of the whole.
template <class Instruction>
void expect_ldmatrix_layout(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Position source = ldmatrix_position(lane, i, transposed);
      EXPECT_EQ(int{typename Traits::SrcLayout{}(source.row, 16 * source.col)},
                int{typename Traits::DstLayout{}(lane, 16 * i)})
          << "lane " << lane << ", " << i;
    }
  }
}

TEST(Fragments, MmaMatchesCute) {
  expect_mma_layouts<cute::SM80_16x8x16_F32BF16BF16F32_TN>(16);
  expect_mma_layouts<cute::SM80_16x8x16_F32F16F16F32_TN>(16);
  expect_mma_layouts<cute::SM80_16x8x8_F32F16F16F32_TN>(8);
}

TEST(Fragments, LdmatrixMatchesCute) {
  expect_ldmatrix_layout<cute::SM75_U32x4_LDSM_N>(false);
  expect_ldmatrix_layout<cute::SM75_U16x8_LDSM_T>(true);
}

}  // namespace
}  // namespace preftune::emulator
