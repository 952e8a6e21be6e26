// Products of tiles that lie in the cache, which are too small and too varied for oneDNN.
//
// A factor is made of 32-bit words. A word is one fp32 value, or, on a CPU that multiplies bf16, a pair of values
// that are neighbours in the inner dimension. Both are stored as float.
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_TILE_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_TILE_PRODUCT_INL_H
#undef PREFTUNE_CPU_TILE_PRODUCT_INL_H
#else
#define PREFTUNE_CPU_TILE_PRODUCT_INL_H
#endif

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

#undef PREFTUNE_HAS_PAIRS
#if defined(HWY_NATIVE_DOT_BF16) && HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
#define PREFTUNE_HAS_PAIRS 1
constexpr bool kHasPairs = true;

HWY_INLINE Vector add_pair_products(Vector a, Vector b, Vector sum) {
  const hn::Repartition<hwy::bfloat16_t, Floats> values;
  Vector unused = splat(0);  // The CPU adds both products to `sum`.
  return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(values, a), hn::BitCast(values, b), sum, unused);
}

// By the CPU's own conversion, which flushes subnormal values as its products do.
HWY_INLINE void store_rounded(uint16_t* bits, Vector vector) {
  hn::StoreU(hn::BitCast(kHalves, hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, Floats>(), vector)), kHalves, bits);
}

HWY_INLINE void store_as_pairs(float* row, int64_t at, Vector vector) {
  store_rounded(reinterpret_cast<uint16_t*>(row) + at, vector);
}
#else
#define PREFTUNE_HAS_PAIRS 0
constexpr bool kHasPairs = false;

// Named only in discarded branches.
Vector add_pair_products(Vector a, Vector b, Vector sum);
void store_as_pairs(float* row, int64_t at, Vector vector);
#endif

// Each lane of `even` and `odd` as one word. Ties round away from zero.
HWY_INLINE Vector pair_of(Vector even, Vector odd) {
  const auto half = hn::Set(kWords, 0x8000);
  const auto high = (hn::BitCast(kWords, odd) + half) & hn::Set(kWords, 0xFFFF0000);
  return hn::BitCast(kFloats, high | hn::ShiftRight<16>(hn::BitCast(kWords, even) + half));
}

struct Tile {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// Cuts tiles from one thread's working memory.
struct TileMemory {
  float* next;

  Tile take(int64_t rows, int64_t cols) {
    const Tile tile{next, cols};
    next += rows * cols;
    return tile;
  }
};

// It may go on to the next multiple of four in both extents.
HWY_NOINLINE inline void transpose(Tile to, Tile from, int64_t rows, int64_t cols) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) to[col][row] = from[row][col];
  }
#else
  const hn::Full128<float> four;
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t col = 0; col < cols; col += 4) {
      const auto line = [&](int64_t i) HWY_ATTR { return hn::LoadU(four, from[row + i] + col); };
      const auto even_low = hn::InterleaveLower(four, line(0), line(2));
      const auto even_high = hn::InterleaveUpper(four, line(0), line(2));
      const auto odd_low = hn::InterleaveLower(four, line(1), line(3));
      const auto odd_high = hn::InterleaveUpper(four, line(1), line(3));
      hn::StoreU(hn::InterleaveLower(four, even_low, odd_low), four, to[col] + row);
      hn::StoreU(hn::InterleaveUpper(four, even_low, odd_low), four, to[col + 1] + row);
      hn::StoreU(hn::InterleaveLower(four, even_high, odd_high), four, to[col + 2] + row);
      hn::StoreU(hn::InterleaveUpper(four, even_high, odd_high), four, to[col + 3] + row);
    }
  }
#endif
}

// The left factor, whose words are read one at a time and so may lie in any order.
struct Factor {
  const float* data;
  int64_t row_stride;
  int64_t inner_stride;
};

HWY_INLINE Factor as_is(Tile tile) { return {tile.data, tile.stride, 1}; }
HWY_INLINE Factor transposed(Tile tile) { return {tile.data, 1, tile.stride}; }

constexpr int64_t kProductRows = 4;

template <bool kPairs, int kVectors>
HWY_INLINE void multiply_columns(Tile out, Factor a, Tile b, int64_t rows, int64_t col, int64_t words,
                                 bool accumulate) {
  for (int64_t row = 0; row < rows; row += kProductRows) {
    Vector sums[kProductRows][kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kProductRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] =
          accumulate ? load(out[row + i / kVectors] + col + i % kVectors * kLanes) : splat(0);
    }
    const float* left = a.data + row * a.row_stride;
    const float* right = b.data + col;
    for (int64_t word = 0; word < words; ++word, left += a.inner_stride, right += b.stride) {
#pragma GCC unroll 16
      for (int i = 0; i < kProductRows * kVectors; ++i) {
        const Vector x = splat(left[i / kVectors * a.row_stride]);
        const Vector y = load(right + i % kVectors * kLanes);
        Vector& sum = sums[i / kVectors][i % kVectors];
        if constexpr (kPairs) {
          sum = add_pair_products(x, y, sum);
        } else {
          sum = hn::MulAdd(x, y, sum);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kProductRows * kVectors; ++i) {
      store(out[row + i / kVectors] + col + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
}

// out (+)= a b. `rows` is a multiple of kProductRows, `cols` of kLanes, and `inner` of the values in a word.
template <bool kPairs>
HWY_NOINLINE void multiply(Tile out, Factor a, Tile b, int64_t rows, int64_t cols, int64_t inner, bool accumulate) {
  constexpr int kWidest = kLanes == 16 ? 4 : 3;  // As many sums as leave registers for the factors.
  const int64_t words = kPairs ? inner / 2 : inner;
  int64_t col = 0;
  for (; col + kWidest * kLanes <= cols; col += kWidest * kLanes) {
    multiply_columns<kPairs, kWidest>(out, a, b, rows, col, words, accumulate);
  }
  const int64_t left = (cols - col) / kLanes;
  if (kWidest > 3 && left == 3) multiply_columns<kPairs, 3>(out, a, b, rows, col, words, accumulate);
  if (left == 2) multiply_columns<kPairs, 2>(out, a, b, rows, col, words, accumulate);
  if (left == 1) multiply_columns<kPairs, 1>(out, a, b, rows, col, words, accumulate);
}

// Rows `row` and `row + 1` of a factor whose inner dimension runs down the tile.
template <bool kPairs>
HWY_INLINE void store_two_rows(Tile tile, int64_t row, int64_t col, Vector even, Vector odd) {
  if constexpr (kPairs) {
    store(tile[row / 2] + col, pair_of(even, odd));
  } else {
    store(tile[row] + col, even);
    store(tile[row + 1] + col, odd);
  }
}

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
