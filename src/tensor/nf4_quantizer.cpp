// The inner loops have fixed lengths and work on local arrays, which is what the compiler needs to vectorise them.
#include "tensor/nf4_quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "tensor/nf4.h"

namespace preftune::inline tensor {
namespace {

constexpr int64_t kBandValues = int64_t{1} << 17;  // Read at once, and still in the cache when they are quantised.
constexpr int64_t kWordBytes = sizeof(int32_t);

// The index of the nearest code, the lower on a tie, is the number of these below a value.
template <size_t kCount>
constexpr std::array<float, kCount - 1> midpoints(const std::array<float, kCount>& codes) {
  std::array<float, kCount - 1> between{};
  for (size_t i = 0; i < between.size(); ++i) between[i] = (codes[i] + codes[i + 1]) / 2;
  return between;
}

// Edge `index` of `parts` equal parts of [0.1, 1], rounded as torch.linspace rounds it: once, from the nearer end.
constexpr float edge(int index, int parts) {
  const double step = (1.0F - 0.1F) / static_cast<float>(parts);
  return static_cast<float>(index < (parts + 1) / 2 ? 0.1F + step * index : 1 - step * (parts - index));
}

// 0, 1, and +-10^(i - 6) times the middles of 2^i equal parts of [0.1, 1], in rising order.
constexpr std::array<float, 256> kScaleCodes = [] {
  constexpr int kZero = 127;
  std::array<float, 256> codes{};
  int parts = 1;
  for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    for (int part = 0; part < parts; ++part) {
      const float code = decade * ((edge(part, parts) + edge(part + 1, parts)) / 2);
      codes[kZero + parts + part] = code;
      codes[kZero - parts - part] = -code;
    }
    parts *= 2;
  }
  codes.back() = 1;
  return codes;
}();

constexpr auto kMidpoints = midpoints(kNf4Codes);
constexpr auto kScaleMidpoints = midpoints(kScaleCodes);

// Finite even for a block of zeros, whose values then get the code 0.
float inverse_of(float scale) { return 1 / std::max(scale, std::numeric_limits<float>::min()); }

// Writes the 64 indices of a block that has `count` values, and returns its scale.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)  // The clone is chosen before that sanitizer has started.
[[gnu::target_clones("avx2", "default")]]
#endif
float quantize_block(const float* values, int64_t count, uint8_t* indices) {
  std::array<float, kNf4Block> block;
  if (count == kNf4Block) {
    std::memcpy(block.data(), values, sizeof(block));
  } else {
    std::fill(std::copy_n(values, count, block.begin()), block.end(), 0.0F);
  }
  int32_t largest = 0;  // Magnitudes are ordered as their bits are.
  for (const float value : block) largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
  const auto scale = std::bit_cast<float>(largest);
  const float inverse = inverse_of(scale);
  std::array<int32_t, kNf4Block> below;
  for (int i = 0; i < kNf4Block; ++i) {
    const float value = block[i] * inverse;
    int32_t passed = 0;  // With ?: in place of the cast, GCC leaves branches here.
#pragma GCC unroll 15
    for (const float midpoint : kMidpoints) passed += static_cast<int32_t>(value > midpoint);
    below[i] = passed;
  }
  for (int i = 0; i < kNf4Block; ++i) indices[i] = static_cast<uint8_t>(below[i]);
  return scale;
}

// `indices` has room up to the end of its last 64.
void pack_row(uint8_t* indices, int64_t count, uint8_t* bytes) {
  std::fill(indices + count, indices + round_up(count, kNf4Block), 0);
  const int64_t row_bytes = code_columns(WeightFormat::kNf4, count) * kWordBytes;
  std::array<uint8_t, kNf4Block / 2> packed;
  for (int64_t done = 0; done < row_bytes; done += std::ssize(packed), indices += kNf4Block) {
    for (size_t i = 0; i < packed.size(); ++i) {
      packed[i] = static_cast<uint8_t>(indices[2 * i] << 4 | indices[2 * i + 1]);
    }
    std::memcpy(bytes + done, packed.data(), std::min(std::ssize(packed), row_bytes - done));
  }
}

// The blocks that these columns of a row touch.
Range blocks_of(const TensorInfo& matrix, int64_t row, Range cols) {
  if (cols.empty()) return {};
  const Range span = cols.shifted(row * matrix.cols());
  return {span.begin / kNf4Block, ceil_div(span.end, kNf4Block)};
}

// A box in which each block that `box` touches lies whole, and in one run of memory.
Box widened(const TensorInfo& matrix, const Box& box) {
  if (matrix.cols() % kNf4Block == 0) return {box.rows, blocks_of(matrix, 0, box.cols).scaled(kNf4Block)};
  const int64_t begin = blocks_of(matrix, box.rows.begin, box.cols).begin * kNf4Block;
  const int64_t end = blocks_of(matrix, box.rows.end - 1, box.cols).end * kNf4Block;
  return {{begin / matrix.cols(), std::min(matrix.rows(), ceil_div(end, matrix.cols()))}, {0, matrix.cols()}};
}

void require_inside(const TensorInfo& matrix, const Box& box) {
  require(intersect(box.rows, {0, matrix.rows()}) == box.rows && intersect(box.cols, {0, matrix.cols()}) == box.cols,
          "the box lies inside the matrix");
}

}  // namespace

int64_t nf4_scale_columns(const TensorInfo& matrix, const Box& box, bool double_quantised) {
  int64_t most = 0;
  // Where a row starts in a block repeats after 64 rows.
  for (int64_t row = box.rows.begin; row < std::min(box.rows.end, box.rows.begin + kNf4Block); ++row) {
    most = std::max(most, blocks_of(matrix, row, box.cols).size());
  }
  return double_quantised ? ceil_div(most, kWordBytes) : most;
}

std::span<const float> nf4_scale_codes() { return kScaleCodes; }

Nf4Quantizer::Nf4Quantizer(const TensorInfo& matrix, bool double_quantised)
    : matrix_(matrix),
      double_quantised_(double_quantised),
      block_scales_(ceil_div(matrix.rows() * matrix.cols(), kNf4Block)) {}

void Nf4Quantizer::quantize(TensorSource& source, const Box& box, const Tensor& codes) {
  if (box.size() == 0) return source.read(matrix_, {}, {});  // So that every rank finds a missing tensor.
  require_inside(matrix_, box);
  require(codes.dtype == DType::kInt32 && codes.rows == box.rows.size() &&
              codes.cols == code_columns(WeightFormat::kNf4, box.cols.size()),
          "the codes fit the box");
  const int64_t total = matrix_.rows() * matrix_.cols();
  const int64_t step = ceil_div(kBandValues, widened(matrix_, box).cols.size());
  std::vector<float> values;
  std::vector<uint8_t> indices(round_up(box.cols.size(), kNf4Block) + kNf4Block);
  for (int64_t first = box.rows.begin; first < box.rows.end; first += step) {
    const Range rows = intersect(box.rows, {first, first + step});
    const Box window = widened(matrix_, {rows, box.cols});
    values.resize(window.size());
    source.read(matrix_, window, Tensor::dense(values.data(), DType::kFp32, window.rows.size(), window.cols.size()));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t row_start = row * matrix_.cols();
      // From an index in the matrix to one in `values`.
      const int64_t shift = (row - window.rows.begin) * window.cols.size() - window.cols.begin - row_start;
      const Range blocks = blocks_of(matrix_, row, box.cols);
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const int64_t start = block * kNf4Block;
        block_scales_[block] = quantize_block(&values[start + shift], std::min(kNf4Block, total - start),
                                              &indices[(block - blocks.begin) * kNf4Block]);
      }
      pack_row(&indices[(row_start + box.cols.begin) % kNf4Block], box.cols.size(),
               codes.row<uint8_t>(row - box.rows.begin));
    }
  }
}

void Nf4Quantizer::finish() {
  if (!double_quantised_ || block_scales_.empty()) return;
  const int64_t count = std::ssize(block_scales_);
  const auto mean = static_cast<float>(std::accumulate(block_scales_.begin(), block_scales_.end(), 0.0) / count);
  scale_table_.assign(1 + ceil_div(count, kNf4ScaleBlock), 0);
  scale_table_.front() = mean;
  scale_bytes_.resize(count);
  for (int64_t first = 0; first < count; first += kNf4ScaleBlock) {
    const int64_t end = std::min(count, first + kNf4ScaleBlock);
    float& largest = scale_table_[1 + first / kNf4ScaleBlock];
    for (int64_t i = first; i < end; ++i) largest = std::max(largest, std::abs(block_scales_[i] - mean));
    const float inverse = inverse_of(largest);
    for (int64_t i = first; i < end; ++i) {
      const float value = (block_scales_[i] - mean) * inverse;
      int index = 0;  // A binary search without branches, which would be mispredicted half of the time.
      for (int half = 128; half > 0; half /= 2) {
        index += half * static_cast<int>(value > kScaleMidpoints[index + half - 1]);
      }
      scale_bytes_[i] = static_cast<uint8_t>(index);
    }
  }
}

float Nf4Quantizer::scale_of(int64_t block) const {
  if (scale_bytes_.empty()) return block_scales_[block];
  // Stored, so that no compiler fuses the product with the sum.
  const volatile float product = kScaleCodes[scale_bytes_[block]] * scale_table_[1 + block / kNf4ScaleBlock];
  return product + scale_table_.front();
}

void Nf4Quantizer::scales_of(const Box& box, const Tensor& scales) const {
  if (box.size() == 0) return;
  require_inside(matrix_, box);
  const bool as_bytes = !scale_bytes_.empty();
  require(scales.dtype == (as_bytes ? DType::kInt32 : DType::kFp32) && scales.rows == box.rows.size() &&
              scales.cols >= nf4_scale_columns(matrix_, box, as_bytes),
          "the scales fit the box");
  for (int64_t row = 0; row < scales.rows; ++row) {
    const Range blocks = blocks_of(matrix_, box.rows.begin + row, box.cols);
    std::fill_n(scales.row<uint8_t>(row), scales.cols * kWordBytes, 0);
    if (as_bytes) {
      std::copy_n(&scale_bytes_[blocks.begin], blocks.size(), scales.row<uint8_t>(row));
    } else {
      std::copy_n(&block_scales_[blocks.begin], blocks.size(), scales.row<float>(row));
    }
  }
}

void Nf4Quantizer::dequantize(const Tensor& out, Range rows, const Tensor& codes) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const auto* bytes = codes.row<const uint8_t>(row - rows.begin);
    auto* values = out.row<float>(row - rows.begin);
    for (int64_t col = 0; col < out.cols;) {
      const int64_t block = (row * out.cols + col) / kNf4Block;
      const float scale = scale_of(block);
      for (const int64_t end = std::min(out.cols, (block + 1) * kNf4Block - row * out.cols); col < end; ++col) {
        values[col] = kNf4Codes[(bytes[col / 2] >> (col % 2 == 0 ? 4 : 0)) & 15] * scale;
      }
    }
  }
}

}  // namespace preftune::inline tensor
