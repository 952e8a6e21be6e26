// The bound on a product, against a model of the arithmetic of tensor cores.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include "cases/builders.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

using Sum = std::function<double(const std::vector<double>& terms)>;

// Towards zero, to so many bits below the leading bit of `largest`.
double truncated(double value, double largest, int bits) {
  const double unit = largest == 0 ? 1 : std::ldexp(1, std::ilogb(largest) - bits);
  return std::trunc(value / unit) * unit;
}

// A step aligns the sum and a block of exact products to the largest of them, with a few extra bits, adds them, and
// truncates the result to fp32.
Sum tensor_core(size_t block, int extra_bits) {
  return [=](const std::vector<double>& terms) {
    double sum = 0;
    for (size_t first = 0; first < terms.size(); first += block) {
      std::vector step(terms.begin() + first, terms.begin() + std::min(terms.size(), first + block));
      step.push_back(sum);
      double largest = 0;
      for (const double term : step) largest = std::max(largest, std::abs(term));
      sum = 0;
      for (const double term : step) sum += truncated(term, largest, 23 + extra_bits);
      sum = truncated(sum, std::abs(sum), 23);
    }
    return sum;
  };
}

// What compare() says of a product with that kind of sum, where it is told of so many terms on tensor cores.
std::string verdict(DType dtype, int64_t k, const Sum& sum, int64_t tensor_core_terms) {
  const Case c{"", dtype, Layout::kDense,
               matmul(dtype, {.m = 9, .n = 17, .k = k, .transpose_b = true, .fp32_out = true})};
  PlainBackend host;
  Operands operands(host, c.layout);
  const auto product = std::get<op::Matmul>(c.prepare(operands));
  std::vector<double> terms(k);
  for (int64_t i = 0; i < product.out.rows; ++i) {
    for (int64_t j = 0; j < product.out.cols; ++j) {
      for (int64_t term = 0; term < k; ++term) terms[term] = get(product.a, i, term) * get(product.b, j, term);
      set(product.out, i, j, sum(terms));
    }
  }
  Result result = operands.download();
  for (Output& output : result) output.tensor_core_terms = tensor_core_terms;
  return compare(result, run_plain(c));
}

TEST(ProductBound, AllowsForTheTruncationOfEveryGeneration) {
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const int64_t k : {33, 1543, 8192}) {
      for (const auto& [block, extra_bits] : {std::pair{4, 1}, {8, 1}, {8, 2}, {16, 2}})
        EXPECT_EQ(verdict(dtype, k, tensor_core(block, extra_bits), k), "") << k << " in blocks of " << block;
    }
  }
}

TEST(ProductBound, StaysTightWhereNoTensorCoresAreAtWork) {
  EXPECT_NE(verdict(DType::kFp16, 1543, tensor_core(8, 2), 0), "");
}

TEST(ProductBound, StillRefusesAPartialSumIn16BitsAndALostTerm) {
  const Sum halves_in_fp16 = [](const std::vector<double>& terms) {
    std::array<double, 2> halves{};
    for (size_t i = 0; i < terms.size(); ++i) halves[2 * i / terms.size()] += terms[i];
    return fp16_to_float(float_to_fp16(static_cast<float>(halves[0]))) + halves[1];
  };
  const Sum without_last = [](std::vector<double> terms) {
    terms.pop_back();
    return tensor_core(16, 2)(terms);
  };
  for (const int64_t k : {1543, 8192}) {
    EXPECT_NE(verdict(DType::kFp16, k, halves_in_fp16, k), "") << k;
    EXPECT_NE(verdict(DType::kFp16, k, without_last, k), "") << k;
  }
}

}  // namespace
}  // namespace preftune::cases
