#include "cases/large_product.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <functional>
#include <utility>

#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

using testing::HasSubstr;

// Plain loops, with something done to each product's result.
class Spoilt final : public PlainBackend {
 public:
  explicit Spoilt(std::function<void(const Tensor& out)> spoil) : spoil_(std::move(spoil)) {}

  using PlainBackend::run;
  void run(const op::Matmul& op) override {
    PlainBackend::run(op);
    spoil_(op.out);
  }

 private:
  std::function<void(const Tensor& out)> spoil_;
};

Tensor shaped(DType dtype, int64_t rows, int64_t cols) { return {nullptr, dtype, rows, cols, cols + 8}; }

// The three products of a linear layer from 40 features to 70, on 100 tokens.
std::vector<Check> layer_checks() {
  const Tensor in = shaped(DType::kBf16, 100, 40);
  const Tensor out = shaped(DType::kBf16, 100, 70);
  const Tensor weight = shaped(DType::kBf16, 70, 40);
  std::vector<Check> checks;
  for (const op::Matmul& product : {op::Matmul{out, in, weight, false, true},
                                    {in, out, weight},
                                    {shaped(kFp32, 70, 40), out, in, true, false, true}})
    checks.push_back(check_of(ProductShape(product), 100));
  return checks;
}

TEST(LargeProduct, PassesARightOneAndIsNamedByItsShape) {
  PlainBackend right;
  for (const Check& check : layer_checks()) EXPECT_EQ(check.run(right), "") << check.name;
  EXPECT_EQ(layer_checks().front().name, "matmul_forward/bf16/99x70x40_out_stride78_a_stride48_b_stride48");
}

TEST(LargeProduct, FindsOneWrongValueInAnyRow) {
  for (const Check& check : layer_checks()) {
    for (const int64_t row : {0, 33, 68}) {
      for (const double error : {0.25, double{NAN}}) {
        Spoilt backend([=](const Tensor& out) { add(out, std::min(row, out.rows - 1), 31, error); });
        EXPECT_THAT(check.run(backend), HasSubstr(fmt::format("99 tokens, the result from row {}: [0, 31]", row)));
      }
    }
  }
}

TEST(LargeProduct, FindsAFaultAtFewTokensAlone) {
  Spoilt backend([](const Tensor& out) { add(out, 0, 0, out.rows < 10 ? 1 : 0); });
  EXPECT_THAT(layer_checks().front().run(backend), HasSubstr("with 3 tokens"));
}

TEST(LargeProduct, FindsOneBitThatDiffersInTheSecondRun) {
  for (const Check& check : layer_checks()) {
    Spoilt backend([runs = 0](const Tensor& out) mutable { *static_cast<uint8_t*>(out.address(50, 20)) ^= runs++; });
    EXPECT_THAT(check.run(backend), HasSubstr(kNotRepeatable)) << check.name;
  }
}

}  // namespace
}  // namespace preftune::cases
