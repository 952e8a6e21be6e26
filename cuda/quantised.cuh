// How a kernel reads quantised weights, as op::QuantisedMatrix describes them. A template parameter kBits is the size
// of a code: 4 in NF4 and MXFP4, and 8 in int8.
#pragma once

#include <bit>
#include <cmath>

#include "backend/expert_operations.h"
#include "cuda/matrix.cuh"
#include "tensor/mxfp4.h"
#include "tensor/nf4.h"

namespace preftune::cuda {

// In global memory, where a warp's look-ups meet in one cache line. Constant memory would serve them one by one, and
// an array in a function would be copied to each thread's local memory.
alignas(sizeof(kNf4Codes)) __device__ const auto kNf4Table = kNf4Codes;
alignas(sizeof(kMxfp4Codes)) __device__ const auto kMxfp4Table = kMxfp4Codes;

// Calls `function.operator()<kBits>()` with the size of the format's codes.
template <class Function>
void with_code_bits(WeightFormat format, const Function& function) {
  if (code_bits(format) == 8) {
    function.template operator()<8>();
  } else {
    function.template operator()<4>();
  }
}

// What the code at this place of a word stands for. In 4 bits, a byte's high half comes first.
template <int kBits>
__device__ __forceinline__ float code_in(uint32_t word, unsigned place, const float* table) {
  if constexpr (kBits == 8) {
    return static_cast<float>(static_cast<int8_t>(word >> 8 * place));
  } else {
    return table[word >> 4 * (place ^ 1) & 15];
  }
}

// The scales of at most 32 neighbours in a row, which lie in one block or two.
struct RunScales {
  __device__ float operator[](int i) const { return i < in_first ? first : second; }

  float first;
  float second;
  int in_first;
};

// One matrix, or all the rows of a stack.
class QuantisedView {
 public:
  explicit QuantisedView(const op::QuantisedMatrix& matrix) : QuantisedView(op::QuantisedStack{matrix}) {}
  explicit QuantisedView(const op::QuantisedStack& stack)
      : codes(stack.bands.codes),
        scales_(stack.bands.scale_codes.empty() ? stack.bands.scales : Tensor{}),
        scale_bytes_(stack.bands.scale_codes.empty() ? Tensor{} : stack.bands.scales),
        scale_codes_(stack.bands.scale_codes),
        scale_tables_(stack.bands.scale_table),
        first_indices_(stack.first_indices),
        first_index_(stack.bands.first_index),
        global_cols_(stack.bands.global_cols),
        band_rows_(static_cast<unsigned>(stack.band_rows)),
        block_bits_(std::countr_zero(static_cast<uint64_t>(block_size(stack.bands.format)))),
        is_mxfp4_(stack.bands.format == WeightFormat::kMxfp4) {}

  // What the codes of 4 bits stand for, copied to shared memory, which is nearer. All of a block's threads call this.
  __device__ __forceinline__ const float* shared_code_table() const {
    __shared__ float table[kNf4Codes.size()];
    if (threadIdx.x < kNf4Table.size()) table[threadIdx.x] = code_table()[threadIdx.x];
    __syncthreads();
    return table;
  }

  // Of `count` columns from `col`, all inside the row.
  template <int kBits>
  __device__ __forceinline__ RunScales scales(int64_t row, uint64_t col, int count) const {
    if constexpr (kBits == 8) {
      return {*scales_.at(row), 0, kNf4Block};
    } else {
      const unsigned band = band_rows_ == 0 ? 0 : static_cast<unsigned>(row) / band_rows_;
      const int64_t first_index = band_rows_ == 0 ? first_index_ : first_indices_.data[band];
      const uint64_t row_start = first_index + (row - band * band_rows_) * global_cols_;
      const uint64_t block = (row_start + col) >> block_bits_;
      const int64_t place = block - (row_start >> block_bits_);
      const int size = 1 << block_bits_;
      const int in_first = size - static_cast<int>((row_start + col) & (size - 1));
      return {scale_of(row, band, block, place), in_first < count ? scale_of(row, band, block + 1, place + 1) : 0,
              in_first};
    }
  }

  // N neighbours from `col`, a multiple of N, whose codes lie in whole words or in a part of one. The first `count` of
  // them lie inside the row, and the others have any finite value.
  template <int kBits, int N>
  __device__ __forceinline__ Pack<N> values(int64_t row, uint64_t col, int count) const {
    constexpr int kInWord = 32 / kBits;
    const RunScales run = scales<kBits>(row, col, count);
    const unsigned first = col % kInWord / N * N;  // The compiler cannot know that N divides `col`.
    Pack<N> pack;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i % kInWord == 0 && i < count) word = static_cast<uint32_t>(*codes.at(row, (col + i) / kInWord));
      pack[i] = code_in<kBits>(word, first + i % kInWord, code_table()) * (kBits == 8 ? run.first : run[i]);
    }
    return pack;
  }

  Matrix<int32_t> codes;

 private:
  __device__ __forceinline__ const float* code_table() const {
    return is_mxfp4_ ? kMxfp4Table.data() : kNf4Table.data();
  }

  // `block` counts in the global matrix, and `place` in this row of the scales.
  __device__ __forceinline__ float scale_of(int64_t row, unsigned band, uint64_t block, int64_t place) const {
    if (scales_.data != nullptr) return *scales_.at(row, place);
    const uint8_t byte = reinterpret_cast<const uint8_t*>(scale_bytes_.at(row))[place];
    if (is_mxfp4_) return scale_codes_.data[byte];
    const float* table = scale_tables_.at(band);
    // A plain product would be fused with the sum, and so not be rounded.
    return fmaf(scale_codes_.data[byte], table[1 + block / kNf4ScaleBlock], 0.0F) + table[0];
  }

  Matrix<float> scales_;         // Null where a scale is a byte.
  Matrix<int32_t> scale_bytes_;  // Null where it is not.
  Matrix<float> scale_codes_;
  Matrix<float> scale_tables_;
  Matrix<int32_t> first_indices_;
  int64_t first_index_;
  int64_t global_cols_;
  unsigned band_rows_;  // Zero in a single matrix.
  int block_bits_;      // A block has 2^this values.
  bool is_mxfp4_;
};

inline constexpr int kRun = 32;

// The codes and scales of 32 neighbours in a row, in registers. With kRegular, they lie in one block.
template <int kBits, bool kRegular>
struct WeightRun {
  static constexpr int kInWord = 32 / kBits;
  static constexpr int kWords = kRun / kInWord;

  // Of the first `count` columns from `col`; with none, it reads nothing. If `aligned`, the run is whole, and starts at
  // a multiple of 16 bytes.
  __device__ __forceinline__ void load(const QuantisedView& weight, int64_t row, int64_t col, int count, bool aligned) {
    words = {};
    scales = {};
    if (count <= 0) return;
    const auto* first = reinterpret_cast<const uint32_t*>(weight.codes.at(row, col / kInWord));
    if (aligned) {
      words = *reinterpret_cast<const Vector<uint32_t, kWords>*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words.elements[i] = i * kInWord < count ? first[i] : 0;
    }
    scales = weight.scales<kBits>(row, col, kRegular ? 1 : count);
  }

  // Columns 8 * chunk and the next seven. Those beyond `count` have any finite value.
  __device__ __forceinline__ Pack<kChunk> expand(int chunk, const float* table) const {
    Pack<kChunk> values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int place = chunk * kChunk + i;
      values[i] = code_in<kBits>(words.elements[place / kInWord], place % kInWord, table) *
                  (kRegular || kBits == 8 ? scales.first : scales[place]);
    }
    return values;
  }

  Vector<uint32_t, kWords> words;
  RunScales scales;
};

}  // namespace preftune::cuda
