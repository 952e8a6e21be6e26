// Small matmuls that a block of 8 warps makes together, with the sums in registers. 16-bit factors lie in shared
// memory and go through tensor cores. fp32 factors lie anywhere and take plain FMAs, and their sums are spread over the
// threads in the same way, so a kernel is written once for all types. Every extent is a multiple of 16.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/matrix.cuh"
#include "cuda/warp.cuh"

namespace preftune::cuda {

inline constexpr int kProductWarps = 8;
inline constexpr int kProductThreads = kProductWarps * kLanes;

// A small matrix whose rows are aligned to 16 bytes.
template <class T>
struct Tile {
  __device__ T* at(int row, int col = 0) const { return data + row * stride + col; }
  __device__ Tile from_col(int col) const { return {data + col, stride}; }

  T* data;
  int stride;
};

// A factor that is read with its rows as columns.
template <class T>
struct Transposed : Tile<T> {};

template <class T>
__device__ __forceinline__ Transposed<T> transposed(Tile<T> tile) {
  return {tile};
}

// Calls `visit(row, col)` for this thread's share of the 16-byte vectors of [rows, cols], where cols <= kCols.
template <class T, int kCols, class Visit>
__device__ __forceinline__ void each_vector(int rows, int cols, const Visit& visit) {
  constexpr int kAcross = kCols / kVectorWidth<T>;
  const int col = static_cast<int>(threadIdx.x % kAcross) * kVectorWidth<T>;
  if (col >= cols) return;
  for (int row = static_cast<int>(threadIdx.x / kAcross); row < rows; row += kProductThreads / kAcross) visit(row, col);
}

// Rounds two neighbours into memory that may be shared.
template <class T>
__device__ __forceinline__ void store_pair(T* to, float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    store_anywhere(to, Pack<2>{first, second});
  } else {
    *reinterpret_cast<uint32_t*>(to) = round_pair<T>(first, second);
  }
}

// Likewise 16 bytes.
template <class T>
__device__ __forceinline__ void store_vector(T* to, const Pack<kVectorWidth<T>>& pack) {
  const auto word = [&](int i) { return rounded_word<T>(pack, i); };
  *reinterpret_cast<uint4*>(to) = make_uint4(word(0), word(1), word(2), word(3));
}

// A tile in shared memory. 16 spare bytes end each row, so the 8 rows that a warp reads at once lie in different banks.
template <class T, int kRows, int kCols>
struct alignas(16) SharedTile {
  static constexpr int kStride = kCols + kVectorWidth<T>;

  __device__ Tile<T> tile() { return {reinterpret_cast<T*>(bytes), kStride}; }

  unsigned char bytes[sizeof(T) * kRows * kStride];
};

// Brings a factor from global memory to where a product can read it: after start(), cp_commit(), cp_wait() and a
// barrier, it is at view().
template <class T, int kRows, int kCols>
struct Staged {
  __device__ void start(Tile<T> from, int rows, int cols) {
    each_vector<T, kCols>(rows, cols,
                          [&](int row, int col) { cp_async<16>(copy.tile().at(row, col), from.at(row, col), true); });
  }
  __device__ Tile<T> view(Tile<T> /*from*/) { return copy.tile(); }

  SharedTile<T, kRows, kCols> copy;
};

// fp32 is read in place, through the L1 cache. Its copies would not fit into shared memory.
template <int kRows, int kCols>
struct Staged<float, kRows, kCols> {
  __device__ void start(Tile<float> /*from*/, int /*rows*/, int /*cols*/) {}
  __device__ Tile<float> view(Tile<float> from) { return from; }
};

__device__ __forceinline__ void wait_for_staged() {
  cp_commit();
  cp_wait<0>();
  __syncthreads();
}

// Where a value of BlockSums lies. The own indices count a thread's values, and are constants once a loop is unrolled.
struct Place {
  int row;
  int col;
  int own_row;
  int own_col;
};

// An fp32 matrix of up to [kRows, kCols]. A warp has 16 rows, and a thread has values in two of them.
template <int kRows, int kCols>
class BlockSums {
 public:
  static constexpr int kWarpsAcross = kProductWarps / (kRows / 16);
  static constexpr int kWarpCols = kCols / kWarpsAcross;
  static constexpr int kOwnCols = kWarpCols / kQuad;
  static_assert(kWarpCols % 16 == 0);

  // A thread's elements of a tile. They are converted only when used, so that their loads need not be waited for.
  template <class T>
  struct Elements {
    __device__ float operator[](Place place) const {
      return static_cast<float>(pairs[place.own_row][place.own_col / 2].elements[place.own_col % 2]);
    }

    Vector<T, 2> pairs[2][kOwnCols / 2];
  };

  __device__ explicit BlockSums(int rows = kRows, int cols = kCols) : rows_(rows), cols_(cols) {}

  __device__ static int row(int own_row) { return warp_row() + 8 * own_row + lane() / kQuad; }

  __device__ float& operator[](Place place) { return value(place.own_row, place.own_col); }

  // Calls `visit(place)` for this thread's values.
  template <class Visit>
  __device__ __forceinline__ void each(const Visit& visit) const {
    each_pair([&](Place first, Place second) {
      visit(first);
      visit(second);
    });
  }

  // Calls `visit(first, second)` for pairs of neighbours in a row.
  template <class Visit>
  __device__ __forceinline__ void each_pair(const Visit& visit) const {
#pragma unroll
    for (int own_col = 0; own_col < kOwnCols; own_col += 2) {
      if (!has_square(own_col / 4)) continue;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        visit(Place{row(r), col(own_col), r, own_col}, Place{row(r), col(own_col) + 1, r, own_col + 1});
      }
    }
  }

  template <class T>
  __device__ __forceinline__ Elements<T> load(Tile<T> from) const {
    Elements<T> elements{};
    each_pair([&](Place place, Place) {
      elements.pairs[place.own_row][place.own_col / 2] = load_first<2>(from.at(place.row, place.col), 2, true);
    });
    return elements;
  }

  // to[place] = value_at(place), rounded.
  template <class T, class ValueAt>
  __device__ __forceinline__ void store(Tile<T> to, const ValueAt& value_at) const {
    each_pair(
        [&](Place first, Place second) { store_pair(to.at(first.row, first.col), value_at(first), value_at(second)); });
  }

  template <class T>
  __device__ __forceinline__ void store(Tile<T> to) {
    store(to, [&](Place place) { return (*this)[place]; });
  }

  // Adds a [rows, depth] b [depth, cols]. Each is a Tile, or a Transposed one.
  template <template <class> class A, template <class> class B, class T>
  __device__ __forceinline__ void add_product(A<T> a, B<T> b, int depth) {
    constexpr bool kDepthAlongA = std::is_same_v<A<T>, Tile<T>>;
    constexpr bool kDepthAlongB = !std::is_same_v<B<T>, Tile<T>>;
    if (!has_square(0)) return;
    if constexpr (std::is_same_v<T, float>) {
      add_plainly<kDepthAlongA, kDepthAlongB>(a, b, depth);
    } else {
      add_on_tensor_cores<kDepthAlongA, kDepthAlongB, T>(a, b, depth);
    }
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kLanes); }
  __device__ static int warp_row() { return static_cast<int>(threadIdx.x / kLanes / kWarpsAcross) * 16; }
  __device__ static int warp_col() { return static_cast<int>(threadIdx.x / kLanes % kWarpsAcross) * kWarpCols; }
  __device__ static int col(int own_col) { return warp_col() + own_col / 2 * 8 + lane() % kQuad * 2 + own_col % 2; }

  // Whether that square of 16 x 16, of this warp's, lies within the matrix.
  __device__ bool has_square(int square) const { return warp_row() < rows_ && warp_col() + 16 * square < cols_; }

  __device__ float& value(int own_row, int own_col) { return values_[own_col / 2][2 * own_row + own_col % 2]; }

  // A square of 16, as four of 8: the outer index moves first if kOuterFirst, as in the left factor of mma().
  template <bool kOuterFirst, bool kDepthAlongRow, class T>
  __device__ __forceinline__ static void read_square(uint32_t (&out)[4], Tile<T> tile, int outer, int inner) {
    outer += (kOuterFirst ? lane() / 8 % 2 : lane() / 16) * 8;
    inner += (kOuterFirst ? lane() / 16 : lane() / 8 % 2) * 8;
    if constexpr (kDepthAlongRow) {
      ldmatrix(out, tile.at(outer + lane() % 8, inner));
    } else {
      ldmatrix_transposed(out, tile.at(inner + lane() % 8, outer));
    }
  }

  template <bool kDepthAlongA, bool kDepthAlongB, class T>
  __device__ __forceinline__ void add_on_tensor_cores(Tile<T> a, Tile<T> b, int depth) {
#pragma unroll 2
    for (int inner = 0; inner < depth; inner += 16) {
      uint32_t left[4];
      read_square<true, kDepthAlongA>(left, a, warp_row(), inner);
#pragma unroll
      for (int square = 0; square < kWarpCols / 16; ++square) {
        if (!has_square(square)) continue;
        uint32_t right[4];
        read_square<false, kDepthAlongB>(right, b, warp_col() + 16 * square, inner);
        mma<T>(values_[2 * square], left, right[0], right[1]);
        mma<T>(values_[2 * square + 1], left, right[2], right[3]);
      }
    }
  }

  static constexpr int kPlainStep = 4;

  template <bool kDepthAlongRow>
  __device__ __forceinline__ static Pack<kPlainStep> read_terms(Tile<float> tile, int outer, int inner) {
    if constexpr (kDepthAlongRow) {
      return cuda::load<kPlainStep>(tile.at(outer, inner));
    } else {
      Pack<kPlainStep> terms;
#pragma unroll
      for (int i = 0; i < kPlainStep; ++i) terms[i] = *tile.at(inner + i, outer);
      return terms;
    }
  }

  template <bool kDepthAlongA, bool kDepthAlongB>
  __device__ __forceinline__ void add_plainly(Tile<float> a, Tile<float> b, int depth) {
#pragma unroll 1
    for (int inner = 0; inner < depth; inner += kPlainStep) {
      const Pack<kPlainStep> upper = read_terms<kDepthAlongA>(a, row(0), inner);
      const Pack<kPlainStep> lower = read_terms<kDepthAlongA>(a, row(1), inner);
#pragma unroll
      for (int own_col = 0; own_col < kOwnCols; ++own_col) {
        if (!has_square(own_col / 4)) continue;
        const Pack<kPlainStep> right = read_terms<kDepthAlongB>(b, col(own_col), inner);
#pragma unroll
        for (int i = 0; i < kPlainStep; ++i) {
          value(0, own_col) += upper[i] * right[i];
          value(1, own_col) += lower[i] * right[i];
        }
      }
    }
  }

  int rows_;
  int cols_;
  float values_[kWarpCols / 8][4] = {};
};

// In shared memory, a sum for each row of a BlockSums of 64 rows. Two warps share a row, so a barrier must come between
// set() and the reading.
struct RowSums {
  static constexpr int kRows = 64;

  // Each thread gives its share of its two rows.
  __device__ void set(const float (&own)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = quad_sum(own[r]);
      if (threadIdx.x % kQuad == 0) halves[threadIdx.x / kLanes % 2][BlockSums<kRows, kRows>::row(r)] = sum;
    }
  }
  __device__ float operator[](int row) const { return halves[0][row] + halves[1][row]; }

  float halves[2][kRows];
};

// For a kernel whose dynamic shared memory is one `Shared`.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory_as() {
  static_assert(sizeof(Shared) <= 64 << 10, "what Turing has");
  return *dyn_smem<Shared, sizeof(Shared)>();
}

}  // namespace preftune::cuda
