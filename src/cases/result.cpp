#include "cases/result.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/range.h"

namespace preftune::cases {
namespace {

// A sum of k random terms in fp32 is off by about sqrt(k) / 4 roundings of its largest result, and exp(x) by |x|
// roundings. 32 roundings of 2^-24 cover both at the sizes of the cases, and are 256 times finer than fp16 or TF32.
constexpr double kFp32Error = 0x1p-19;

// Tensor cores truncate their running sum where other units round it, so their errors do not cancel: they all point
// towards zero. An instruction adds at least 8 terms, and loses less than a unit in the sum's last place, which is at
// most 2^-23 of the largest sum. Turing truncates after every 4 terms, but a truncation loses half a unit on average.
double truncation_error(int64_t terms) { return static_cast<double>(ceil_div(terms, 8)) * 0x1p-23; }

// The gap between neighbouring numbers at `value`. Two nearly equal results may round to either side of it.
double spacing(DType dtype, double value) {
  const double smallest_normal = dtype == DType::kFp16 ? 0x1p-14 : 0x1p-126;
  return std::ldexp(2 * rounding_error(dtype), std::ilogb(std::max(std::abs(value), smallest_normal)));
}

// The error before the last rounding, as a share of the tensor's size. Each side of an attention gradient has three
// independent roundings of about 0.4 rounding_error each, so two sides differ by about one. Twice that is allowed.
double relative_error(const Output& output, double of_sums) {
  return output.accuracy == Accuracy::kFp32 ? of_sums : 2 * std::max(of_sums, rounding_error(output.dtype));
}

std::string compare_values(const Output& actual, const Output& expected, double least_error) {
  const double of_sums = std::max(kFp32Error, least_error) +
                         truncation_error(std::max(actual.tensor_core_terms, expected.tensor_core_terms));
  const double bound = std::max({relative_error(expected, of_sums), actual.chain_error, expected.chain_error});
  double largest = 0;
  for (const double value : expected.values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  const double shared_error = bound * largest;

  std::string first;
  int64_t wrong = 0;
  double error_squares = 0;
  double value_squares = 0;
  for (int64_t i = 0; i < std::ssize(expected.values); ++i) {
    const double want = expected.values[i];
    const double got = actual.values[i];
    if (std::isinf(want) && got == want) continue;
    error_squares += (got - want) * (got - want);
    value_squares += want * want;
    if (got == want) continue;
    const bool exact = expected.accuracy == Accuracy::kExact || !std::isfinite(want);
    const double allowed = exact ? 0 : spacing(expected.dtype, want) + shared_error;
    if (std::abs(got - want) <= allowed || wrong++ > 0) continue;
    first = fmt::format("[{}, {}] is {:.9g}, not {:.9g} +- {:.2g}", i / expected.cols, i % expected.cols, got, want,
                        allowed);
  }
  if (wrong > 0) return fmt::format("{} ({} of {} values differ)", first, wrong, expected.values.size());

  // In 16 bits the bound on each value is wide beside a typical value, so the typical error is bounded as well.
  const double typical = std::sqrt(error_squares / value_squares);
  if (expected.accuracy == Accuracy::kRoundedTerms && typical > bound) {
    return fmt::format("the relative root-mean-square error is {:.2g}, above {:.2g}", typical, bound);
  }
  return {};
}

}  // namespace

double rounding_error(DType dtype) {
  if (dtype == DType::kBf16) return 0x1p-8;
  return dtype == DType::kFp16 ? 0x1p-11 : 0x1p-24;
}

std::string compare(const Result& actual, const Result& expected, double least_error) {
  require(actual.size() == expected.size(), "both results come from one case");
  std::string message;
  for (size_t i = 0; i < actual.size(); ++i) {
    require(actual[i].values.size() == expected[i].values.size(), "both results come from one case");
    if (const int64_t damaged = actual[i].damaged_guards + expected[i].damaged_guards; damaged > 0) {
      message += fmt::format("{}: {} elements outside the tensor were written\n", actual[i].name, damaged);
    }
    if (expected[i].accuracy == Accuracy::kScratch) continue;
    const std::string difference = compare_values(actual[i], expected[i], least_error);
    if (!difference.empty()) message += fmt::format("{}: {}\n", actual[i].name, difference);
  }
  return message;
}

}  // namespace preftune::cases
