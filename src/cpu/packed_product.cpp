// A word holds two neighbours of the inner dimension. A packed factor is a run of groups, each [words][width]: strips
// of 8 rows of `a`, or panels of 48 columns of `b`. A thread packs one panel, which stays in its second-level cache
// while all strips pass by, and meanwhile fetches the next. `a` is read where it lies if its rows consist of words.
#include "cpu/packed_product.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/packed_product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "cpu/tile_product-inl.h"

#ifndef PREFTUNE_CPU_PACKED_FACTOR
#define PREFTUNE_CPU_PACKED_FACTOR
namespace preftune::cpu {

constexpr int64_t kStrip = 8;
constexpr int64_t kPanel = 48;
constexpr int64_t kSquare = 8;  // Packing moves this many words of this many rows or columns at a time.

struct PackedFactor {
  Tensor source;
  bool inner_runs_down = false;
  int64_t width = 0;
  uint32_t* data = nullptr;

  int64_t outer() const { return inner_runs_down ? source.cols : source.rows; }
  int64_t inner() const { return inner_runs_down ? source.rows : source.cols; }
  int64_t words() const { return ceil_div(inner(), 2); }
  int64_t bands() const { return ceil_div(inner_runs_down ? words() : padded_outer(), kSquare); }
  PackedFactor part(Range outer, Range inner) const {
    return {source.slice_rows(inner_runs_down ? inner : outer).slice_cols(inner_runs_down ? outer : inner),
            inner_runs_down, width};
  }
  int64_t padded_outer() const { return round_up(outer(), std::min<int64_t>(width, 16)); }

  uint32_t* at(int64_t index, int64_t word) const {
    return data + (index / width * words() + word) * width + index % width;
  }
};

// out = earlier + a b, where `earlier` may be empty, or `out` itself. `a` has data if it is packed, and `b` has none.
struct PackedProduct {
  Tensor out;
  Tensor earlier;
  PackedFactor a;
  PackedFactor b;
};

}  // namespace preftune::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {
namespace {

bool multiplies_pairs() { return kHasPairs; }

#if PREFTUNE_HAS_PAIRS

// A square that reaches beyond the factor is filled up with zeros.
void pack_edge(const PackedFactor& factor, uint32_t* to, int64_t first, int64_t first_word) {
  const auto value = [&](int64_t index, int64_t inner) -> uint32_t {
    if (index >= factor.outer() || inner >= factor.inner()) return 0;
    return factor.inner_runs_down ? factor.source.row<uint16_t>(inner)[index]
                                  : factor.source.row<uint16_t>(index)[inner];
  };
  for (int64_t word = first_word; word < std::min(factor.words(), first_word + kSquare); ++word, to += factor.width) {
    for (int64_t i = 0; i < kSquare; ++i) to[i] = value(first + i, 2 * word) | value(first + i, 2 * word + 1) << 16;
  }
}

constexpr hn::Full256<uint32_t> kSquareRow;

HWY_INLINE void interleave_square(uint32_t* to, int64_t width, const uint16_t* from, int64_t stride) {
  const hn::Full128<uint16_t> values;
#pragma GCC unroll 8
  for (int64_t word = 0; word < kSquare; ++word) {
    const auto even = hn::PromoteTo(kSquareRow, hn::LoadU(values, from + 2 * word * stride));
    const auto odd = hn::PromoteTo(kSquareRow, hn::LoadU(values, from + (2 * word + 1) * stride));
    hn::StoreU(even | hn::ShiftLeft<16>(odd), kSquareRow, to + word * width);
  }
}

HWY_INLINE void transpose_square(uint32_t* to, int64_t width, const uint16_t* from, int64_t stride) {
  const hn::Full128<uint16_t> half;
  const hn::Full256<uint16_t> whole;
#pragma GCC unroll 2
  for (int64_t word = 0; word < kSquare; word += 4) {
    const auto line = [&](int64_t i) HWY_ATTR {
      const uint16_t* upper = from + (i + 4) * stride + 2 * word;
      return hn::BitCast(kSquareRow, hn::Combine(whole, hn::LoadU(half, upper), hn::LoadU(half, upper - 4 * stride)));
    };
    const auto even_low = hn::InterleaveLower(kSquareRow, line(0), line(2));
    const auto even_high = hn::InterleaveUpper(kSquareRow, line(0), line(2));
    const auto odd_low = hn::InterleaveLower(kSquareRow, line(1), line(3));
    const auto odd_high = hn::InterleaveUpper(kSquareRow, line(1), line(3));
    hn::StoreU(hn::InterleaveLower(kSquareRow, even_low, odd_low), kSquareRow, to + word * width);
    hn::StoreU(hn::InterleaveUpper(kSquareRow, even_low, odd_low), kSquareRow, to + (word + 1) * width);
    hn::StoreU(hn::InterleaveLower(kSquareRow, even_high, odd_high), kSquareRow, to + (word + 2) * width);
    hn::StoreU(hn::InterleaveUpper(kSquareRow, even_high, odd_high), kSquareRow, to + (word + 3) * width);
  }
}

// One band of squares, which lies along the source's rows.
void pack_band(const PackedFactor& shared, int64_t band) {
  const PackedFactor factor = shared;  // The stores cannot alias a copy.
  const bool down = factor.inner_runs_down;
  const int64_t stride = factor.source.stride;
  const int64_t height = down ? 2 * kSquare : kSquare;
  int64_t index = down ? 0 : band * kSquare;
  int64_t word = down ? band * kSquare : 0;
  uint32_t* to = factor.at(index, word);
  const bool has_next = factor.width == kStrip && (band + 2) * height <= factor.source.rows;
  for (int64_t in_group = 0, square = 0; index < factor.padded_outer() && word < factor.words(); ++square) {
    if (index + kSquare > factor.outer() || 2 * (word + kSquare) > factor.inner()) {
      pack_edge(factor, to, index, word);
    } else {
      const int64_t col = down ? index : 2 * word;
      const uint16_t* from = factor.source.row<uint16_t>(band * height) + col;
      // A square is four lines' worth of values.
      for (int64_t i = 0; has_next && i < 4; ++i) hwy::Prefetch(from + (height + (4 * square + i) % height) * stride);
      if (down) {
        interleave_square(to, factor.width, from, stride);
      } else {
        transpose_square(to, factor.width, from, stride);
      }
    }
    if (down) {
      index += kSquare;
      in_group += kSquare;
      to += kSquare + (in_group == factor.width ? (factor.words() - 1) * factor.width : 0);
      if (in_group == factor.width) in_group = 0;
    } else {
      word += kSquare;
      to += kSquare * factor.width;
    }
  }
}

// Walks through the cache lines of a matrix.
class Fetcher {
 public:
  explicit Fetcher(const Tensor& matrix)
      : row_(static_cast<const char*>(matrix.data)),
        rows_(matrix.empty() ? 0 : matrix.rows),
        bytes_(matrix.cols * size_of(matrix.dtype)),
        pitch_(matrix.stride * size_of(matrix.dtype)) {}

  HWY_INLINE void fetch_line() {
    if (rows_ == 0) return;
    hwy::Prefetch(row_ + std::min(at_, bytes_ - 1));
    at_ += 64;
    if (at_ < bytes_ + 63) return;
    at_ = 0;
    if (--rows_ > 0) row_ += pitch_;
  }

 private:
  const char* row_;
  int64_t rows_;
  int64_t bytes_;
  int64_t pitch_;
  int64_t at_ = 0;
};

// Byte offsets. With a pitch of 4 it is packed.
struct Strip {
  const char* data;
  int64_t pitch;
  int64_t step;
};

struct TileWork {
  Strip strip;
  const float* panel;
  int64_t words;
  Tensor out;
  Tensor earlier;
};

HWY_NOINLINE void store_any_tile(const TileWork& work, const float* sums) {
  for (int64_t row = 0; row < work.out.rows; ++row) {
    for (int64_t i = 0; i < work.out.cols; i += kLanes) {
      const Vector sum = load(sums + row * kPanel + i);
      store(row_of(work.out, row), i, work.earlier.empty() ? sum : sum + load(row_of(work.earlier, row), i));
    }
  }
}

template <int kVectors>
HWY_NOINLINE void multiply_tile(const TileWork& work, Fetcher& next_panel) {
  constexpr int kSums = kStrip * kVectors;
  Vector sums[kSums];
#pragma GCC unroll 24
  for (Vector& sum : sums) sum = splat(0);
  const auto [first, pitch, step] = work.strip;
  const char* left = first;
  const float* right = work.panel;
  Fetcher results(work.earlier.empty() ? work.out : work.earlier);
  for (int64_t done = 0; done < work.words; done += kSquare) {
    // One request at a time, since a burst of them would stall the core.
    results.fetch_line();
    if (done % (2 * kSquare) == 0) next_panel.fetch_line();
    for (int64_t count = std::min(kSquare, work.words - done); count > 0; --count, left += step, right += kPanel) {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        float word = 0;
        std::memcpy(&word, left + i / kVectors * pitch, sizeof word);
        sums[i] = add_pair_products(splat(word), load(right + i % kVectors * kLanes), sums[i]);
      }
    }
  }

  if (kVectors < 3 || work.out.size() < kStrip * kPanel) {
    alignas(64) float tile[kStrip * kPanel];
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) store(tile + i / kVectors * kPanel + i % kVectors * kLanes, sums[i]);
    return store_any_tile(work, tile);
  }
  const auto for_sums = [&](const Tensor& tensor, auto* data, const auto& body) HWY_ATTR {
    const int64_t stride = tensor.stride;
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) body(sums[i], data + i / kVectors * stride + i % kVectors * kLanes);
  };
  const Tensor& earlier = work.earlier;
  if (!earlier.empty() && earlier.dtype == DType::kFp32) {
    for_sums(earlier, earlier.row<float>(), [](Vector& sum, const float* at) HWY_ATTR { sum = sum + load(at); });
  } else if (!earlier.empty()) {
    for_sums(earlier, earlier.row<uint16_t>(),
             [](Vector& sum, const uint16_t* at) HWY_ATTR { sum = sum + load_bf16(at); });
  }
  if (work.out.dtype == DType::kFp32) {
    for_sums(work.out, work.out.row<float>(), [](Vector sum, float* at) HWY_ATTR { store(at, sum); });
  } else {
    for_sums(work.out, work.out.row<uint16_t>(), [](Vector sum, uint16_t* at) HWY_ATTR { store_rounded(at, sum); });
  }
}

// `tiles` counts through the strips of each panel in turn.
void multiply_tiles(const PackedProduct& product, Range tiles, uint32_t* memory) {
  const PackedFactor& a = product.a;
  const int64_t strips = ceil_div(product.out.rows, kStrip);
  const auto columns_of = [&](int64_t panel) {
    return intersect(Range{panel, panel + 1}.scaled(kPanel), {0, product.out.cols});
  };
  // The last rows are packed in any case, since there may be nothing to read after them.
  PackedFactor last = a.part({(strips - 1) * kStrip, a.outer()}, {0, a.inner()});
  last.data = memory + kPanel * a.words();
  if (a.data == nullptr) pack_band(last, 0);

  for (int64_t index = tiles.begin / strips; index * strips < tiles.end; ++index) {
    const Range cols = columns_of(index);
    PackedFactor panel = product.b.part(cols, {0, a.inner()});
    panel.data = memory;
    for (int64_t band = 0; band < panel.bands(); ++band) pack_band(panel, band);
    Fetcher next((index + 1) * strips < tiles.end ? product.b.part(columns_of(index + 1), {0, a.inner()}).source
                                                  : Tensor{});
    const auto multiply = cols.size() > 2 * kLanes ? multiply_tile<3>
                          : cols.size() > kLanes   ? multiply_tile<2>
                                                   : multiply_tile<1>;
    TileWork work{{}, reinterpret_cast<const float*>(memory), a.words(), product.out, product.earlier};
    const Range mine = intersect(tiles.shifted(-index * strips), {0, strips});
    for (int64_t strip = mine.begin; strip < mine.end; ++strip) {
      const Range rows{strip * kStrip, std::min(product.out.rows, (strip + 1) * kStrip)};
      const auto aim = [&](Tensor& tile, const Tensor& whole) {
        tile.data = whole.address(rows.begin, cols.begin);
        tile.rows = rows.size();
        tile.cols = cols.size();
      };
      aim(work.out, product.out);
      if (!product.earlier.empty()) aim(work.earlier, product.earlier);
      if (a.data != nullptr || strip + 1 == strips) {
        const uint32_t* words = a.data != nullptr ? a.data + rows.begin * a.words() : last.data;
        work.strip = {reinterpret_cast<const char*>(words), 4, 4 * kStrip};
      } else {
        work.strip = {a.source.row<char>(rows.begin), 2 * a.source.stride, 4};
      }
      multiply(work, next);
    }
  }
}

#else
void pack_band(const PackedFactor&, int64_t) {}
void multiply_tiles(const PackedProduct&, Range, uint32_t*) {}
#endif

}  // namespace
}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace preftune::cpu {

HWY_EXPORT(multiplies_pairs);
HWY_EXPORT(pack_band);
HWY_EXPORT(multiply_tiles);

namespace {

constexpr int64_t kLeastExtent = 64;
constexpr int64_t kMostInner = 3072;               // A panel then has 288 KiB.
constexpr int64_t kMostValues = int64_t{9} << 19;  // Of `a` at a time, for the third-level cache.

void pack(const Workers& workers, const PackedFactor& factor) {
  workers.for_tasks(workers.threads, [&](int64_t part, int) {
    const Range mine = split(factor.bands(), workers.threads, part);
    for (int64_t band = mine.begin; band < mine.end; ++band) HWY_DYNAMIC_DISPATCH(pack_band)(factor, band);
  });
}

// Rows a multiple of 2 KiB apart would compete for a few sets of the first-level cache.
bool needs_packing(const PackedFactor& a) {
  return a.inner_runs_down || a.inner() % 2 != 0 || a.source.stride % 1024 == 0;
}

}  // namespace

bool suits_packing(const op::Matmul& op) {
  return op.a.dtype == DType::kBf16 && std::min({op.out.rows, op.out.cols, op.inner()}) >= kLeastExtent &&
         HWY_DYNAMIC_DISPATCH(multiplies_pairs)();
}

void multiply_by_packing(Workers& workers, const op::Matmul& op) {
  const PackedFactor a{op.a, op.transpose_a, kStrip};
  const PackedFactor b{op.b, !op.transpose_b, kPanel};
  const int64_t k = a.inner();
  const int64_t most_rows = kMostValues / std::min(k, kMostInner) / kStrip * kStrip;
  const bool needs_sums = k > kMostInner && op.out.dtype != DType::kFp32;
  const int64_t most_cols = needs_sums ? kMostInner : op.out.cols;
  constexpr int64_t kThreadRoom = (kPanel + kStrip) * kMostInner / 2;
  const int64_t strips_room = round_up(most_rows * ceil_div(std::min(k, kMostInner), 2), 16);
  auto* const memory = workers.scratch.take<uint32_t>(workers.threads * kThreadRoom + strips_room +
                                                      (needs_sums ? most_rows * most_cols : 0));
  uint32_t* const strips = memory + workers.threads * kThreadRoom;

  for_parts(op.out.rows, most_rows, kStrip, [&](Range rows) {
    for_parts(op.out.cols, most_cols, kPanel, [&](Range cols) {
      const Tensor out = op.out.slice_rows(rows).slice_cols(cols);
      Tensor earlier = op.accumulate ? out : Tensor{};
      for_parts(k, kMostInner, 2 * kSquare, [&](Range inner) {
        PackedProduct product{out, earlier, a.part(rows, inner), b.part(cols, inner)};
        if (needs_sums && inner.end < k)
          product.out = Tensor::dense(strips + strips_room, DType::kFp32, out.rows, out.cols);
        if (needs_packing(product.a)) {
          product.a.data = strips;
          pack(workers, product.a);
        }
        const int64_t tiles = ceil_div(out.rows, kStrip) * ceil_div(out.cols, kPanel);
        workers.for_tasks(workers.threads, [&](int64_t part, int thread) {
          HWY_DYNAMIC_DISPATCH(multiply_tiles)(product, split(tiles, workers.threads, part),
                                               memory + thread * kThreadRoom);
        });
        earlier = product.out;
      });
    });
  });
}

}  // namespace preftune::cpu
#endif
