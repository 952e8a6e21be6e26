#include "tensor/int8_quantizer.h"

#include <gmock/gmock.h>

#include <cmath>
#include <utility>

namespace preftune {
namespace {

class Rows : public TensorSource {
 public:
  Rows(int64_t rows, std::vector<float> all) : info{"weight", {rows, std::ssize(all) / rows}}, values(std::move(all)) {}

  void read(const TensorInfo& /*tensor*/, const Box& box, const Tensor& to) override {
    convert_on_host(to, view_of(view_of(values).reshaped(info.rows(), info.cols()), box));
  }

  TensorInfo info;
  std::vector<float> values;
};

struct Quantised {
  std::vector<int> codes;
  std::vector<float> scales;
};

Quantised quantize_box(Rows& matrix, const Box& box) {
  const int64_t words = code_columns(WeightFormat::kInt8, box.cols.size());
  std::vector<int32_t> memory(box.rows.size() * words);
  const Tensor codes = view_of(memory).reshaped(box.rows.size(), words);
  Int8Quantizer quantizer(matrix.info);
  quantizer.quantize(matrix, box, codes);
  Quantised result{{}, std::vector<float>(box.rows.size())};
  quantizer.scales_of(box, view_of(result.scales).reshaped(box.rows.size(), 1));
  for (int64_t row = 0; row < codes.rows; ++row)
    result.codes.insert(result.codes.end(), codes.row<int8_t>(row), codes.row<int8_t>(row) + box.cols.size());
  return result;
}

TEST(Int8Quantizer, ScalesARowByItsLargestMagnitudeAndRoundsTiesToEven) {
  Rows matrix(2, {-254, 1, 3, 5, 100.9F, 0.5F, -0.25F, 0, 0.1F, 0.5F});
  const Quantised result = quantize_box(matrix, {{0, 2}, {0, 5}});
  EXPECT_THAT(result.codes, testing::ElementsAre(-127, 0, 2, 2, 50, 127, -64, 0, 25, 127));
  EXPECT_THAT(result.scales, testing::ElementsAre(2, 0.5F / 127));
}

TEST(Int8Quantizer, SomeColumnsHaveTheScaleOfTheWholeRow) {
  Rows matrix(2, {1, 1, 1, -254, 8, 6});
  const Quantised result = quantize_box(matrix, {{1, 2}, {1, 3}});
  EXPECT_THAT(result.codes, testing::ElementsAre(4, 3));
  EXPECT_THAT(result.scales, testing::ElementsAre(2));
}

TEST(Int8Quantizer, ZerosStayZerosAndAValueThatIsNotFiniteShowsInTheScale) {
  Rows matrix(3, {0, 0, 1, NAN, INFINITY, 1});
  const Quantised result = quantize_box(matrix, {{0, 3}, {0, 2}});
  EXPECT_THAT(result.codes, testing::Each(0));
  EXPECT_THAT(result.scales, testing::ElementsAre(0, testing::IsNan(), INFINITY));
}

}  // namespace
}  // namespace preftune
