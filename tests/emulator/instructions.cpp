#include "emulator/instructions.h"

#include <cuda_fp16.h>
#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstring>

#include "emulator/async_copy.h"
#include "emulator/counts.h"
#include "emulator/fragments.h"

namespace preftune::emulator {
namespace {

struct FromBf16 {
  float operator()(uint16_t bits) const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct FromFp16 {
  using Table = std::array<float, 1 << 16>;

  static const Table& shared_table() {
    static const Table kTable = [] {
      Table values{};
      for (size_t bits = 0; bits < values.size(); ++bits) {
        values[bits] = __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
      }
      return values;
    }();
    return kTable;
  }

  const Table& table = shared_table();
  float operator()(uint16_t bits) const { return table[bits]; }
};

uint16_t element(const uint32_t* registers, int i) { return static_cast<uint16_t>(registers[i / 2] >> (i % 2 * 16)); }

template <int kDepth, class Widen>
void multiply(const LaneOperands& lanes) {
  ++counts().mma_instructions;
  counts().mma_beside_copies += has_copies_in_flight();
  const Widen widen;
  float a[16][kDepth];
  float b[kDepth][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& operands = *static_cast<const MmaOperands*>(lanes[lane]);
#pragma GCC unroll 8
    for (int i = 0; i < kDepth / 2; ++i) {
      const auto [row, col] = a_position(lane, i);
      a[row][col] = widen(element(operands.a, i));
    }
#pragma GCC unroll 4
    for (int i = 0; i < kDepth / 4; ++i) {
      const auto [row, col] = b_position(lane, i);
      b[row][col] = widen(element(operands.b, i));
    }
  }
  float product[16][8];
  for (int row = 0; row < 16; ++row) {
    for (int col = 0; col < 8; ++col) {
      float sum = 0;
#pragma GCC unroll 16
      for (int k = 0; k < kDepth; ++k) sum += a[row][k] * b[k][col];
      product[row][col] = sum;
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* c = static_cast<const MmaOperands*>(lanes[lane])->c;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const auto [row, col] = c_position(lane, i);
      c[i] += product[row][col];
    }
  }
}

template <bool kTransposed>
void load_matrices(const LaneOperands& lanes) {
  uint16_t rows[kWarpSize][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const void* row = static_cast<const LdmatrixOperands*>(lanes[lane])->row;
    expect_shared("ldmatrix", row, sizeof rows[lane]);
    std::memcpy(rows[lane], row, sizeof rows[lane]);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    uint32_t* out = static_cast<const LdmatrixOperands*>(lanes[lane])->out;
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      const Position low = ldmatrix_position(lane, 2 * r, kTransposed);
      const Position high = ldmatrix_position(lane, 2 * r + 1, kTransposed);
      out[r] = rows[low.row][low.col] | uint32_t{rows[high.row][high.col]} << 16;
    }
  }
}

}  // namespace

void mma_m16n8k8_fp16(const LaneOperands& lanes) { multiply<8, FromFp16>(lanes); }

void mma_m16n8k16_fp16(const LaneOperands& lanes) {
  expect_ampere("mma.m16n8k16");
  multiply<16, FromFp16>(lanes);
}

void mma_m16n8k16_bf16(const LaneOperands& lanes) {
  expect_ampere("mma with bf16");
  multiply<16, FromBf16>(lanes);
}

void ldmatrix(const LaneOperands& lanes) { load_matrices<false>(lanes); }
void ldmatrix_transposed(const LaneOperands& lanes) { load_matrices<true>(lanes); }

void expect_ampere(const char* instruction) {
  if (grid_compute_capability() < 80) kernel_fault(fmt::format("{} needs sm_80 or newer", instruction));
}

void expect_shared(const char* instruction, const void* address, int bytes) {
  const std::span<std::byte> shared = shared_memory();
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared.data());
  if (offset >= shared.size() || offset + bytes > shared.size()) {
    kernel_fault(fmt::format("{} outside the block's dynamic shared memory", instruction));
  }
  if ((offset & (bytes - 1)) != 0) kernel_fault(fmt::format("{} at a misaligned shared address", instruction));
}

}  // namespace preftune::emulator
