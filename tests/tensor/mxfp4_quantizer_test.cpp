#include "tensor/mxfp4_quantizer.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <utility>

#include "tensor/boxes.h"

namespace preftune {
namespace {

// A matrix with two blocks in each row.
class TwoBlockRows : public TensorSource {
 public:
  explicit TwoBlockRows(std::vector<float> all)
      : info{"weight", {std::ssize(all) / (2 * kMxfp4Block), 2 * kMxfp4Block}}, values(std::move(all)) {}

  void read(const TensorInfo& /*tensor*/, const Box& box, const Tensor& to) override {
    convert_on_host(to, view_of(view_of(values).reshaped(info.rows(), info.cols()), box));
  }

  // The box's values, decoded from its codes and its scales as op::QuantisedMatrix describes them.
  std::vector<float> round_trip(const Box& box) {
    const auto words = [&](std::vector<int32_t>& memory, int64_t cols) {
      memory.resize(box.rows.size() * cols);
      return view_of(memory).reshaped(box.rows.size(), cols);
    };
    std::vector<int32_t> of_codes;
    std::vector<int32_t> of_scales;
    const Tensor codes = words(of_codes, code_columns(WeightFormat::kMxfp4, box.cols.size()));
    const Tensor scales = words(of_scales, scale_columns(WeightFormat::kMxfp4, info, box));
    Mxfp4Quantizer quantizer(info);
    quantizer.quantize(*this, box, codes);
    quantizer.scales_of(box, scales);
    std::vector<float> result;
    for (int64_t row = 0; row < codes.rows; ++row) {
      for (int64_t col = 0; col < box.cols.size(); ++col) {
        const uint8_t pair = codes.row<uint8_t>(row)[col / 2];
        const uint8_t scale = scales.row<uint8_t>(row)[(box.cols.begin % kMxfp4Block + col) / kMxfp4Block];
        result.push_back(kMxfp4Codes[col % 2 == 0 ? pair >> 4 : pair & 15] * mxfp4_scale_codes()[scale]);
      }
    }
    return result;
  }

  TensorInfo info;
  std::vector<float> values;
};

TEST(Mxfp4Quantizer, KeepsEveryBitOfValuesThatCameFromMxfp4InAnyBox) {
  std::vector<float> values;
  for (int scale = 0; scale < 253; ++scale) {  // With a larger one, the largest codes overflow fp32.
    for (int magnitudes = 1; magnitudes <= 8; ++magnitudes) {
      for (int i = 0; i < kMxfp4Block; ++i)
        values.push_back(std::ldexp(kMxfp4Codes[i / 2 % magnitudes + i % 2 * 8], scale - 127));
    }
  }
  TwoBlockRows matrix(values);
  for (const Range cols : {Range{0, 64}, {24, 48}, {33, 38}}) {
    const std::vector<float> result = matrix.round_trip({{0, matrix.info.rows()}, cols});
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      const float expected = values[i / cols.size() * matrix.info.cols() + cols.begin + i % cols.size()];
      ASSERT_EQ(std::bit_cast<uint32_t>(result[i]), std::bit_cast<uint32_t>(expected)) << expected;
    }
  }
}

TEST(Mxfp4Quantizer, RoundsOtherValuesToTheNearestCodeAndKeepsAFaultVisible) {
  std::vector<float> values{7.9F, -4.9F, 2.6F, 0.2F, -0.3F};
  values.resize(2 * kMxfp4Block);
  values.back() = INFINITY;
  TwoBlockRows matrix(values);
  EXPECT_THAT(matrix.round_trip({{0, 1}, {0, 5}}), testing::ElementsAre(6, -4, 3, 0, -0.5F));
  EXPECT_TRUE(std::isnan(matrix.round_trip(whole(matrix.info)).back()));
}

}  // namespace
}  // namespace preftune
