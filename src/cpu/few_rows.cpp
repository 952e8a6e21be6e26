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
constexpr int64_t kBytesAhead = 4096;  // Enough to hide the latency of memory.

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
  std::array<const float*, kWeightTile> rows;
  const std::byte* ahead;  // The first row of a later tile.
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

template <bool kPairs, int kVectors>
HWY_INLINE void multiply_tile(float* panel, const float* packed, const Weights& weights, int64_t steps) {
  Vector sums[kVectors][kWeightTile];
#pragma GCC unroll 16
  for (int i = 0; i < kVectors * kWeightTile; ++i) sums[i / kWeightTile][i % kWeightTile] = splat(0);
  for (int64_t step = 0; step < steps; ++step) {
    // A step uses up a cache line's worth of weights, and asks for another. Asking in order of address keeps the CPU's
    // own prefetcher going, which doubles the rate.
    __builtin_prefetch(weights.ahead + step * 64, 0, 2);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kWeightTile; ++i) {
      const Vector x = load(packed + (i % kVectors * steps + step) * kLanes);
      const Vector y = load_block(weights.rows[i / kVectors] + step * kBlock);
      Vector& sum = sums[i % kVectors][i / kVectors];
      if constexpr (kPairs) {
        sum = add_pair_products(x, y, sum);
      } else {
        sum = hn::MulAdd(x, y, sum);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) {
    store_sums(panel + i * kRowsInVector * kWeightPanel, sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
  }
}

// The sums for the rows `cols` of `b`.
template <bool kPairs>
void multiply_panel(float* panel, const float* packed, int64_t rows, Tensor b, Range cols, float* spare) {
  constexpr int kWidest = kLanes == 16 ? 4 : 3;  // As many sums as leave registers for the factors.
  if constexpr (kPairs) b.dtype = DType::kBf16;  // As it is already: this lets the compiler drop the branches.
  const int64_t steps = steps_in(b);
  const int64_t vectors = ceil_div(rows, kRowsInVector);
  const int64_t rows_ahead = round_up(ceil_div(kBytesAhead, b.cols * size_of(b.dtype)), kWeightTile);
  for (int64_t col = cols.begin; col < cols.end; col += kWeightTile, panel += kWeightTile) {
    Weights weights{{}, b.row<std::byte>(std::min(col + rows_ahead, b.rows - 1))};
#pragma GCC unroll 4
    for (int64_t i = 0; i < kWeightTile; ++i) {
      weights.rows[i] = as_words(row_of(b, std::min(col + i, b.rows - 1)), steps, spare + i * steps * kBlock);
    }
    for (int64_t done = 0; done < vectors;) {
      float* to = panel + done * kRowsInVector * kWeightPanel;
      const float* from = packed + done * steps * kLanes;
      if (done + kWidest <= vectors) {
        multiply_tile<kPairs, kWidest>(to, from, weights, steps);
        done += kWidest;
      } else if (done + 2 <= vectors) {
        multiply_tile<kPairs, 2>(to, from, weights, steps);
        done += 2;
      } else {
        multiply_tile<kPairs, 1>(to, from, weights, steps);
        ++done;
      }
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
    for (int64_t row = 0; row < out.rows; ++row) {
      const Row to = row_of(out, row, cols);
      for (int64_t i = 0; i < to.size; i += kLanes) {
        const Vector sums = load(panel[row] + i);
        store(to, i, accumulate ? sums + load(to, i) : sums);
      }
    }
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
  const int64_t packed = packed_room(op.a.rows, op.a.cols);
  const int64_t spare = spare_room(op.a.rows, op.a.cols);
  auto* const memory = workers.scratch.take<float>(packed + workers.threads * spare);
  pack_few_rows(memory, op.a);
  share_weights(workers, op.out, op.a.cols, [&](Range cols, int thread) {
    multiply_packed(op.out.slice_cols(cols), memory, op.b.slice_rows(cols), op.accumulate,
                    memory + packed + thread * spare);
  });
}

}  // namespace preftune::cpu
#endif
