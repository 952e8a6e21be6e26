// One chunk of the gated delta rule as matmuls (Yang et al., "Gated Delta Networks", 2025). Q and K have the chunk's
// normalised queries and keys as rows, and S is the state before it. D[i, j] is the decay from token j to token i, or
// zero if j > i; e[i] is that from before the chunk to i, and f[j] that from j to the chunk's end. With * for a product
// by elements, or by rows:
//
//   (I + A) U = beta * (V - e * K S), where A is beta * K K^T * D below the diagonal
//   out = e * Q S + P U,              where P = Q K^T * D
//   S'  = e[last] S + (f * K)^T U
//
// Highway includes this once for each target, hence the guard that toggles.
#if defined(PREFTUNE_CPU_DELTA_CHUNK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PREFTUNE_CPU_DELTA_CHUNK_INL_H
#undef PREFTUNE_CPU_DELTA_CHUNK_INL_H
#else
#define PREFTUNE_CPU_DELTA_CHUNK_INL_H
#endif

#include <array>
#include <cmath>

#include "cpu/delta_tasks.h"
#include "cpu/tile_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace preftune::cpu::HWY_NAMESPACE {

constexpr int64_t kChunk = op::DeltaRule::kChunk;
constexpr int64_t kStep = op::DeltaRule::kSizeStep;  // A whole number of vectors on every target.

// With padded rows, since a stride of a power of two would crowd a few sets of the cache.
HWY_INLINE Tile take_padded(TileMemory& memory, int64_t rows, int64_t cols) { return memory.take(rows, cols + kStep); }

HWY_INLINE Tile from(Tile tile, int64_t row, int64_t col = 0) { return {tile[row] + col, tile.stride}; }

HWY_INLINE float dot(const float* a, const float* b, int64_t n) {
  Vector sum = splat(0);
  for (int64_t i = 0; i < n; i += kLanes) sum = hn::MulAdd(load(a + i), load(b + i), sum);
  return sum_of(sum);
}

HWY_INLINE void set_scaled(float* to, const float* values, float scale, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) store(to + i, splat(scale) * load(values + i));
}

HWY_INLINE void add_scaled(float* to, const float* values, float scale, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) store(to + i, hn::MulAdd(splat(scale), load(values + i), load(to + i)));
}

HWY_INLINE Row head_row(const Tensor& tensor, int64_t row, int64_t head, int64_t size) {
  return row_of(tensor, row, Range{0, size}.shifted(head * size));
}

// Returns the factor that it has multiplied `values` by.
HWY_INLINE float load_unit(float* to, Row values, float length) {
  for (int64_t i = 0; i < values.size; i += kLanes) store(to + i, load(values, i));
  const float factor = length / std::sqrt(dot(to, to, values.size) + op::DeltaRule::kEpsilon);
  set_scaled(to, to, factor, values.size);
  return factor;
}

inline float query_length(const op::DeltaRule& rule) { return 1 / std::sqrt(static_cast<float>(rule.key_size)); }

// Rows beyond the chunk's tokens, up to a multiple of kStep, are tokens that change nothing.
struct DeltaChunk {
  DeltaChunk(const op::DeltaRule& rule, TileMemory& memory)
      : rule(rule),
        key_size(rule.key_size),
        value_size(rule.value_size),
        q(take_padded(memory, kChunk, key_size)),
        k(take_padded(memory, kChunk, key_size)),
        k_transposed(take_padded(memory, key_size, kChunk)),
        decayed_k(take_padded(memory, kChunk, key_size)),
        kk(take_padded(memory, kChunk, kChunk)),
        qk(take_padded(memory, kChunk, kChunk)),
        decays(take_padded(memory, kChunk, kChunk)),
        minus_a(take_padded(memory, kChunk, kChunk)),
        p(take_padded(memory, kChunk, kChunk)),
        errors(take_padded(memory, kChunk, value_size)),
        u(take_padded(memory, kChunk, value_size)) {}

  // out = a b^T, as far as each row's block of kStep columns that holds the diagonal.
  void multiply_lower(Tile out, Tile a, Tile b_transposed, int64_t inner) const {
    for (int64_t row = 0; row < padded; row += kStep)
      multiply<false>(from(out, row), as_is(from(a, row)), b_transposed, kStep, row + kStep, inner, false);
  }

  // out += L b, where L is such a lower triangle.
  void add_lower_product(Tile out, Tile lower, Tile b, int64_t cols) const {
    for (int64_t row = 0; row < padded; row += kStep)
      multiply<false>(from(out, row), as_is(from(lower, row)), b, kStep, cols, row + kStep, true);
  }

  // out += L^T b
  void add_upper_product(Tile out, Tile lower, Tile b, int64_t cols) const {
    for (int64_t row = 0; row < padded; row += kStep)
      multiply<false>(from(out, row), transposed(from(lower, row, row)), from(b, row), kStep, cols, padded - row, true);
  }

  static int64_t columns_of(int64_t row) { return round_up(row + 1, kStep); }

  // What all value heads of a key head share. The states alone need no queries.
  void load_keys(Range chunk_rows, int64_t key_head, bool with_queries) {
    rows = chunk_rows;
    padded = round_up(rows.size(), kStep);
    for (int64_t i = 0; i < rows.size(); ++i) {
      k_factors[i] = load_unit(k[i], head_row(rule.k, rows.begin + i, key_head, key_size), 1);
      if (with_queries)
        q_factors[i] = load_unit(q[i], head_row(rule.q, rows.begin + i, key_head, key_size), query_length(rule));
    }
    std::fill(k[rows.size()], k[padded], 0.0F);
    std::fill(q[rows.size()], q[padded], 0.0F);
    transpose(k_transposed, k, padded, key_size);
    multiply_lower(kk, k, k_transposed, key_size);
    if (with_queries) multiply_lower(qk, q, k_transposed, key_size);
  }

  // Computes U, and all that leads to it. D is built from products, since differences of summed logarithms would lose
  // digits where a head forgets fast.
  void solve(int64_t head, Tile state) {
    for (int64_t i = 0; i < padded; ++i) {
      gates[i] = i < rows.size() ? DeltaGates(rule, rows.begin + i, head) : DeltaGates();
      from_start[i] = flushed(gates[i].decay * (i == 0 ? 1 : from_start[i - 1]));
      const int64_t above = i == 0 ? 0 : columns_of(i - 1);
      for (int64_t j = 0; j < columns_of(i); j += kLanes) {
        const Vector below_diagonal = j < above ? splat(gates[i].decay) * load(decays[i - 1] + j) : splat(0);
        const Vector decay = hn::IfThenZeroElse(below_diagonal < splat(kLeastDecay), below_diagonal);
        store(decays[i] + j, decay);
        store(minus_a[i] + j, splat(-gates[i].beta) * decay * load(kk[i] + j));
      }
      decays[i][i] = 1;
    }
    for (int64_t i = 0; i < padded; ++i) set_scaled(decayed_k[i], k[i], to_end(i), key_size);

    multiply<false>(errors, as_is(k), state, padded, value_size, key_size, false);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const Row v = head_row(rule.v, rows.begin + i, head, value_size);
      for (int64_t j = 0; j < value_size; j += kLanes) {
        const Vector error = hn::NegMulAdd(splat(from_start[i]), load(errors[i] + j), load(v, j));
        store(errors[i] + j, error);
        store(u[i] + j, splat(gates[i].beta) * error);
      }
    }
    std::fill(u[rows.size()], u[padded], 0.0F);
    for (int64_t row = 0; row < rows.size(); row += kProductRows) {
      multiply<false>(from(u, row), as_is(from(minus_a, row)), u, kProductRows, value_size, row, true);
      for (int64_t i = row + 1; i < row + kProductRows; ++i) {
        for (int64_t j = row; j < i; ++j) add_scaled(u[i], u[j], minus_a[i][j], value_size);
      }
    }
  }

  void decay_scores() const {
    for (int64_t i = 0; i < padded; ++i) {
      for (int64_t j = 0; j < columns_of(i); j += kLanes) store(p[i] + j, load(qk[i] + j) * load(decays[i] + j));
    }
  }

  // `next` may be `state`.
  void advance(Tile next, Tile state) const {
    for (int64_t i = 0; i < key_size; ++i) set_scaled(next[i], state[i], through(), value_size);
    multiply<false>(next, transposed(decayed_k), u, key_size, value_size, rows.size(), true);
  }

  float to_end(int64_t token) const { return decays[padded - 1][token]; }  // f
  float through() const { return from_start[padded - 1]; }

  const op::DeltaRule& rule;
  int64_t key_size;
  int64_t value_size;
  Range rows;
  int64_t padded = 0;
  Tile q, k, k_transposed;
  Tile decayed_k;  // f * K
  Tile kk, qk, decays, minus_a, p;
  Tile errors;  // V - e * K S
  Tile u;
  std::array<float, kChunk> q_factors{}, k_factors{};
  std::array<float, kChunk> from_start{};  // e
  std::array<DeltaGates, kChunk> gates;
};

// The rows of chunk `index` of a segment.
inline Range chunk_rows(const op::Segment& segment, int64_t index) {
  return Range{index * kChunk, std::min<int64_t>(segment.query_count, (index + 1) * kChunk)}.shifted(
      segment.query_begin);
}

inline int64_t chunks_of(const op::Segment& segment) { return ceil_div(segment.query_count, kChunk); }

}  // namespace preftune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
