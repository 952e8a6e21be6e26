#include "tensor/nf4_quantizer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "tensor/nf4.h"

namespace preftune {
namespace {

class Matrix : public TensorSource {
 public:
  // Multiples of 2^-20 in (-1, 1), with a spread that differs from row to row.
  Matrix(int64_t rows, int64_t cols) : info{"weight", {rows, cols}}, values(rows * cols) {
    for (int64_t i = 0; i < rows * cols; ++i) {
      const int64_t spread = 1000 + i / cols * 7919 % 100000;
      values[i] = static_cast<float>(i * i % 1000003 * 48271 % (2 * spread) - spread) * 0x1p-20F;
    }
  }

  void read(const TensorInfo& /*tensor*/, const Box& box, const Tensor& to) override {
    const Tensor all = Tensor::dense(values.data(), DType::kFp32, info.rows(), info.cols());
    convert_on_host(to, all.slice_rows(box.rows).slice_cols(box.cols));
    values_read += box.size();
  }

  TensorInfo info;
  std::vector<float> values;
  int64_t values_read = 0;
};

// Quantises a grid of boxes as separate ranks would, and reads them back by op::Dequantize's formula.
std::vector<float> round_trip(Matrix& matrix, bool twice, int down = 1, int across = 1) {
  struct Rank {
    Box box;
    Nf4Quantizer quantizer;
    std::vector<int32_t> codes;
  };
  const TensorInfo& info = matrix.info;
  std::vector<Rank> ranks;
  std::vector<float> all_scales(ceil_div(std::ssize(matrix.values), kNf4Block));
  for (int i = 0; i < down * across; ++i) {
    const Box box{split(info.rows(), down, i / across), split(info.cols(), across, i % across)};
    const int64_t words = code_columns(WeightFormat::kNf4, box.cols.size());
    Rank& rank =
        ranks.emplace_back(Rank{box, Nf4Quantizer(info, twice), std::vector<int32_t>(box.rows.size() * words)});
    rank.quantizer.quantize(matrix, box, Tensor::dense(rank.codes.data(), DType::kInt32, box.rows.size(), words));
    std::ranges::transform(all_scales, rank.quantizer.block_scales(), all_scales.begin(), std::ranges::max);
  }
  std::vector<float> result(matrix.values.size(), NAN);
  for (auto& [box, quantizer, codes] : ranks) {
    if (twice) std::ranges::copy(all_scales, quantizer.block_scales().begin());
    quantizer.finish();
    const int64_t words = nf4_scale_columns(info, box, twice);
    std::vector<float> memory(box.rows.size() * words);
    const Tensor scales = Tensor::dense(memory.data(), twice ? DType::kInt32 : DType::kFp32, box.rows.size(), words);
    quantizer.scales_of(box, scales);
    const Tensor bytes =
        Tensor::dense(codes.data(), DType::kInt32, box.rows.size(), code_columns(WeightFormat::kNf4, box.cols.size()));
    for (int64_t row = 0; row < box.rows.size(); ++row) {
      const int64_t first = (box.rows.begin + row) * info.cols() + box.cols.begin;
      for (int64_t col = 0; col < box.cols.size(); ++col) {
        const int64_t block = (first + col) / kNf4Block;
        const int64_t slot = block - first / kNf4Block;
        float scale = twice ? nf4_scale_codes()[scales.row<uint8_t>(row)[slot]] : scales.row<float>(row)[slot];
        if (twice) scale = scale * quantizer.scale_table()[1 + block / kNf4ScaleBlock] + quantizer.scale_table()[0];
        const int byte = bytes.row<uint8_t>(row)[col / 2];
        result[first + col] = kNf4Codes[col % 2 == 0 ? byte >> 4 : byte & 15] * scale;
      }
    }
  }
  return result;
}

// The sum of each value's bits times its place, modulo 2^64.
uint64_t checksum(std::span<const float> values) {
  uint64_t sum = 0;
  for (size_t i = 0; i < values.size(); ++i) sum += (i + 1) * std::bit_cast<uint32_t>(values[i]);
  return sum;
}

// The sums are of create_dynamic_map(), and of dequantize_4bit(quantize_4bit()) on this matrix, in bitsandbytes 0.50.2
// with its PyTorch kernels. The mean of the scales was taken in fp64, since in fp32 it depends on the order of the sum.
TEST(Nf4Quantizer, GivesTheValuesOfBitsandbytes) {
  Matrix matrix(192, 200);
  EXPECT_EQ(checksum(nf4_scale_codes()), 51200865550848U);
  EXPECT_EQ(checksum(round_trip(matrix, false)), 1448970668237167675U);
  EXPECT_EQ(checksum(round_trip(matrix, true)), 1448986448183949776U);
}

TEST(Nf4Quantizer, AnyDivisionGivesTheSameValues) {
  for (const auto& [rows, cols] : {std::pair{90, 192}, {131, 135}, {70, 3}, {2, 65}, {1, 1}}) {
    Matrix matrix(rows, cols);
    for (const bool twice : {false, true}) {
      const std::vector<float> expected = round_trip(matrix, twice);
      for (const auto& [down, across] : {std::pair{3, 1}, {1, 2}, {4, 5}, {1, 7}}) {
        EXPECT_TRUE(round_trip(matrix, twice, down, across) == expected)
            << rows << "x" << cols << " in " << down << "x" << across << (twice ? ", twice" : "");
      }
    }
  }
}

TEST(Nf4Quantizer, EachValueOfALargeMatrixGetsTheNearestCode) {
  Matrix matrix(141, 1001);  // More than is read at once, and the last block is not full.
  const std::vector<float> result = round_trip(matrix, false);
  for (size_t first = 0; first < result.size(); first += kNf4Block) {
    const size_t end = std::min<size_t>(result.size(), first + kNf4Block);
    float scale = 0;
    for (size_t i = first; i < end; ++i) scale = std::max(scale, std::abs(matrix.values[i]));
    for (size_t i = first; i < end; ++i) {
      const auto distance = [&](float code) { return std::abs(double{code} * scale - matrix.values[i]); };
      ASSERT_EQ(result[i], std::ranges::min(kNf4Codes, {}, distance) * scale) << i;
    }
  }
}

TEST(Nf4Quantizer, ATieGoesToTheLowerCode) {
  Matrix matrix(1, 3);
  matrix.values = {1, kNf4Codes[8] / 2, kNf4Codes[6] / 2};
  EXPECT_EQ(round_trip(matrix, false), (std::vector<float>{1, 0, kNf4Codes[6]}));
}

TEST(Nf4Quantizer, ZerosStayZeros) {
  for (const int zeros : {64, 256}) {
    Matrix matrix(4, 64);
    std::fill_n(matrix.values.begin(), zeros, 0.0F);
    for (const bool twice : {false, true}) {
      const std::vector<float> result = round_trip(matrix, twice);
      EXPECT_EQ(std::count(result.begin(), result.begin() + zeros, 0.0F), zeros);
    }
  }
}

TEST(Nf4Quantizer, RanksWithWholeBlocksReadOnlyTheirOwn) {
  Matrix matrix(6, 256);
  round_trip(matrix, false, 3, 2);
  EXPECT_EQ(matrix.values_read, 6 * 256);
}

}  // namespace
}  // namespace preftune
