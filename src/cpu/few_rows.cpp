// A vector holds four words (see tile_product-inl.h) from each of several rows of `a`, and meets four words of one row
// of `b`, repeated. So four rows fill the widest vector, and a sum ends with additions inside a block of four lanes.
#include "cpu/few_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/few_rows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = std::min<int64_t>(kLanes, 4);  // Words of one row in a vector.
constexpr int64_t kRowsInVector = kLanes / kBlock;
constexpr int64_t kBytesAhead = 8192;  // Enough to hide the latency of memory.
// As many sums as leave registers for the factors. Many rows of `a` outgrow the first-level cache, and a tile with more
// weights reads them less often.
constexpr int kWeights = kLanes == 16 ? 8 : 4;
constexpr int kWidest = kLanes == 16 ? 2 : 3;
constexpr int kLinesInStep = kWeights / 4;  // The cache lines' worth of weights that a step uses up.
static_assert(kWeights <= kWeightTile);

HWY_INLINE bool in_pairs(DType dtype) { return kHasPairs && dtype == DType::kBf16; }
HWY_INLINE int64_t steps_in(const Tensor& factor) {
  return ceil_div(factor.cols, in_pairs(factor.dtype) ? 2 * kBlock : kBlock);
}

// A row as whole blocks of words: where it lies if it already is that, and else in `spare`.
HWY_INLINE const float* as_words(Row row, int64_t steps, float* spare) {
  const bool native = in_pairs(row.dtype) || row.dtype == DType::kFp32;
  const int64_t bytes = row.size * size_of(row.dtype);
  const int64_t whole = steps * kBlock * sizeof(float);
  if (native && bytes == whole && reinterpret_cast<uintptr_t>(row.data) % sizeof(float) == 0) {
    return static_cast<const float*>(row.data);
  }
  std::fill_n(spare + (steps - 1) * kBlock, kBlock, 0.0F);
  if (native) {
    std::memcpy(spare, row.data, bytes);
  } else {
    for (int64_t i = 0; i < row.size; i += kLanes) store(row_of(spare, row.size), i, load(row, i));
  }
  return spare;
}

// The vectors of the first kRowsInVector rows, step by step; then those of the next rows.
void pack(const Tensor& a, float* packed) {
  constexpr int64_t kPiece = 512;
  const int64_t steps = steps_in(a);
  if (a.rows % kRowsInVector != 0) std::fill_n(packed + a.rows / kRowsInVector * steps * kLanes, steps * kLanes, 0.0F);
  for (int64_t row = 0; row < a.rows; ++row) {
    float* to = packed + row / kRowsInVector * steps * kLanes + row % kRowsInVector * kBlock;
    for (int64_t col = 0; col < a.cols; col += kPiece) {
      const Row piece = row_of(a, row, {col, std::min(col + kPiece, a.cols)});
      const int64_t count = steps_in({nullptr, a.dtype, 1, piece.size});
      float spare[kPiece];
      const float* from = as_words(piece, count, spare);
      for (int64_t i = 0; i < count; ++i, to += kLanes) std::memcpy(to, from + i * kBlock, kBlock * sizeof(float));
    }
  }
}

struct Weights {
  std::array<const float*, kWeights> rows;
  const std::byte* ahead;  // In a later tile.
  int64_t pace;            // The bytes of it that a step asks for.
};

#if HWY_TARGET == HWY_SCALAR
HWY_INLINE Vector load_block(const float* words) { return load(words); }

HWY_INLINE void store_sums(float* to, Vector a, Vector b, Vector c, Vector d) {
  for (const Vector sum : {a, b, c, d}) store(to++, sum);
}
#else
HWY_INLINE Vector load_block(const float* words) { return hn::LoadDup128(kFloats, words); }

// Adds up each block of each vector. The four sums of a block are neighbours in one row of the panel.
HWY_INLINE void store_sums(float* to, Vector a, Vector b, Vector c, Vector d) {
  const Vector ac = hn::InterleaveLower(kFloats, a, c) + hn::InterleaveUpper(kFloats, a, c);
  const Vector bd = hn::InterleaveLower(kFloats, b, d) + hn::InterleaveUpper(kFloats, b, d);
  HWY_ALIGN float sums[kLanes];
  store(sums, hn::InterleaveLower(kFloats, ac, bd) + hn::InterleaveUpper(kFloats, ac, bd));
  for (int64_t row = 0; row < kRowsInVector; ++row) {
    std::memcpy(to + row * kWeightPanel, sums + row * kBlock, kBlock * sizeof(float));
  }
}
#endif

template <bool kPairs, int kVectors, int kLines>
HWY_INLINE void multiply_tile(float* panel, const float* packed, Weights& weights, int64_t steps) {
  Vector sums[kVectors][kWeights];
#pragma GCC unroll 16
  for (int i = 0; i < kVectors * kWeights; ++i) sums[i / kWeights][i % kWeights] = splat(0);
  const int64_t words = steps * kBlock;
  for (int64_t word = 0; word != words; word += kBlock, weights.ahead += weights.pace) {
    // Asking in order of address keeps the CPU's own prefetcher going, which doubles the rate.
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(weights.ahead + 64 * line, 0, 2);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kWeights; ++i) {
      const Vector x = load(packed + (i % kVectors * words + word) * kRowsInVector);
      const Vector y = load_block(weights.rows[i / kVectors] + word);
      Vector& sum = sums[i % kVectors][i / kVectors];
      if constexpr (kPairs) {
        sum = add_pair_products(x, y, sum);
      } else {
        sum = hn::MulAdd(x, y, sum);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kVectors * kWeights; i += 4) {
    const Vector* four = &sums[i / kWeights][i % kWeights];
    store_sums(panel + i / kWeights * kRowsInVector * kWeightPanel + i % kWeights, four[0], four[1], four[2], four[3]);
  }
}

// The sums for the rows `cols` of `b`.
template <bool kPairs>
void multiply_panel(float* panel, const float* packed, int64_t rows, Tensor b, Range cols, float* spare) {
  if constexpr (kPairs) b.dtype = DType::kBf16;  // As it is already: this lets the compiler drop the branches.
  const int64_t steps = steps_in(b);
  const int64_t vectors = ceil_div(rows, kRowsInVector);
  const int64_t bytes = b.cols * size_of(b.dtype);
  const int64_t rows_ahead = round_up(ceil_div(kBytesAhead, bytes), kWeights);
  // Memory is kept busy throughout, and not only while the first rows of `a` pass.
  const int64_t pace = ceil_div(kWeights * bytes, std::max<int64_t>(ceil_div(vectors, kWidest), 1) * steps);
  for (int64_t col = cols.begin; col < cols.end; col += kWeights, panel += kWeights) {
    Weights weights{{}, b.row<std::byte>(std::min(col + rows_ahead, b.rows - 1)), pace};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kWeights; ++i) {
      weights.rows[i] = as_words(row_of(b, std::min(col + i, b.rows - 1)), steps, spare + i * steps * kBlock);
    }
    for (int64_t done = 0; done < vectors;) {
      float* to = panel + done * kRowsInVector * kWeightPanel;
      const float* from = packed + done * steps * kLanes;
      if (vectors == kWidest) {
        multiply_tile<kPairs, kWidest, kLinesInStep>(to, from, weights, steps);
        done += kWidest;
      } else if (done + kWidest <= vectors) {
        multiply_tile<kPairs, kWidest, 1>(to, from, weights, steps);
        done += kWidest;
      } else if (kWidest > 2 && done + 2 <= vectors) {
        multiply_tile<kPairs, 2, kLinesInStep>(to, from, weights, steps);
        done += 2;
      } else {
        multiply_tile<kPairs, 1, kLinesInStep>(to, from, weights, steps);
        ++done;
      }
    }
  }
}

// Rows of whole vectors of bf16, which most calls have, without a branch for each vector.
template <bool kAccumulate>
HWY_INLINE void store_bf16_panel(Tensor out, Tile panel) {
  for (int64_t row = 0; row < out.rows; ++row) {
    uint16_t* to = out.row<uint16_t>() + row * out.stride;
    for (int64_t i = 0; i < out.cols; i += kLanes) {
      store_bf16(to + i, kAccumulate ? load(panel[row] + i) + load_bf16(to + i) : load(panel[row] + i));
    }
  }
}

void store_panel(Tensor out, Tile panel, bool accumulate) {
  if (out.dtype == DType::kBf16 && out.cols % kLanes == 0) {
    return accumulate ? store_bf16_panel<true>(out, panel) : store_bf16_panel<false>(out, panel);
  }
  for (int64_t row = 0; row < out.rows; ++row) {
    const Row to = row_of(out, row);
    for (int64_t i = 0; i < to.size; i += kLanes) {
      const Vector sums = load(panel[row] + i);
      store(to, i, accumulate ? sums + load(to, i) : sums);
    }
  }
}

void multiply_panels(const Tensor& out, const float* packed, const Tensor& b, bool accumulate, float* spare) {
  const Tile panel{spare, kWeightPanel};
  spare += round_up(out.rows, kRowsInVector) * kWeightPanel;
  auto* multiply = multiply_panel<false>;
  if (in_pairs(b.dtype)) multiply = multiply_panel<kHasPairs>;
  for (int64_t first = 0; first < out.cols; first += kWeightPanel) {
    const Range cols{first, std::min(first + kWeightPanel, out.cols)};
    multiply(panel.data, packed, out.rows, b, cols, spare);
    store_panel({out.address(0, first), out.dtype, out.rows, cols.size(), out.stride}, panel, accumulate);
  }
}

// With more rows, oneDNN's copy of `b` pays for itself, and soon if it multiplies in faster units than we do.
int64_t most_rows(DType dtype, bool has_units) {
  if (kLanes == 1) return 0;
#if defined(HWY_AVX3_SPR) && HWY_TARGET == HWY_AVX3_SPR
  const bool same_units = false;  // Such a CPU has AMX.
#else
  const bool same_units = in_pairs(dtype);
#endif
  return dtype == DType::kFp32 || same_units || !has_units ? 128 : 16;
}

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(pack);
HWY_EXPORT(multiply_panels);
HWY_EXPORT(most_rows);

void pack_few_rows(float* packed, const Tensor& a) { HWY_DYNAMIC_DISPATCH(pack)(a, packed); }

void multiply_packed(const Tensor& out, const float* packed, const Tensor& b, bool accumulate, float* spare) {
  HWY_DYNAMIC_DISPATCH(multiply_panels)(out, packed, b, accumulate, spare);
}

bool suits_few_rows(const op::Matmul& op, bool has_units) {
  return !op.transpose_a && op.transpose_b && op.out.rows <= HWY_DYNAMIC_DISPATCH(most_rows)(op.a.dtype, has_units);
}

void multiply_few_rows(Workers& workers, const op::Matmul& op) {
  share_weights(workers, op.out, op.a, 0, [&](Range cols, const float* packed, float* spare) {
    multiply_packed(op.out.slice_cols(cols), packed, op.b.slice_rows(cols), op.accumulate, spare);
  });
}

}  // namespace preftune::cpu
#endif
