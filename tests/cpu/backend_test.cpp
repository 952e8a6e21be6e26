// What the small cases do not reach: memory, large products, and values at the edge of fp32.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "cases/builders.h"
#include "cases/host_element.h"
#include "cpu/cpu_backend.h"

namespace preftune::cases {
namespace {

constexpr std::array kTypes{DType::kFp32, DType::kBf16, DType::kFp16};

int64_t page_faults() {
  rusage usage{};
  require(getrusage(RUSAGE_SELF, &usage) == 0, "getrusage works");
  return usage.ru_minflt;
}

void expect_plain_result(Backend& backend, DType dtype, Product p) {
  const Case c{"", dtype, Layout::kPadded, matmul(dtype, p)};
  EXPECT_EQ(compare(run_case(c, backend), run_plain(c)), "")
      << name_of(dtype) << ' ' << p.m << 'x' << p.n << 'x' << p.k << ' ' << p.transpose_a << p.transpose_b
      << p.accumulate << p.fp32_out;
}

TEST(CpuBackend, AllocatesAlignedMemoryOrNull) {
  const auto backend = make_cpu_backend(1);
  for (const int64_t bytes : {1, 4097, (5 << 20) + 1}) {
    auto* memory = static_cast<char*>(backend->allocate(bytes));
    ASSERT_NE(memory, nullptr);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory) % 256, 0);
    memory[0] = memory[bytes - 1] = 1;
    backend->release(memory, bytes);
  }
  EXPECT_EQ(backend->allocate(int64_t{1} << 60), nullptr);
}

TEST(CpuBackend, ALargeDownloadWritesItsValuesAndNoOthersAtAnyAlignment) {
  constexpr int64_t kValues = 70001;
  std::vector<float> source(kValues + 1);
  std::iota(source.begin(), source.end(), 1.0F);
  for (const int threads : {1, 3}) {
    for (const int64_t offset : {0, 1, 7, 16}) {
      std::vector<float> got(kValues + 32);
      std::vector<float> wanted = got;
      std::copy_n(source.begin() + 1, kValues, wanted.begin() + offset);
      make_cpu_backend(threads)->download(view_of(got).slice_cols({offset, offset + kValues}),
                                          view_of(source).slice_cols({1, kValues + 1}));
      EXPECT_TRUE(got == wanted) << threads << " threads, at " << offset;
    }
  }
}

TEST(CpuBackend, MeasuresEachPeakOnce) {
  const auto backend = make_cpu_backend(1);
  for (const DType dtype : kTypes) {
    const double first = backend->peak_flops(dtype);
    EXPECT_TRUE(first > 0 && std::isfinite(first));
    EXPECT_EQ(backend->peak_flops(dtype), first);
  }
}

TEST(CpuBackend, RepeatedOperationsTouchNoNewPages) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer's allocator holds freed memory back";
#endif
  const auto backend = make_cpu_backend(1);
  for (const Prepare& prepare :
       {matmul(DType::kBf16, {400, 500, 300, true, false, true, true}), matmul(DType::kFp16, {400, 500, 300}),
        attention_backward(DType::kBf16, {.segments = packed_segments({{300, 200}})})}) {
    Operands operands(*backend, Layout::kDense);
    const Operation operation = prepare(operands);
    run(*backend, operation);
    const int64_t before = page_faults();
    for (int i = 0; i < 20; ++i) run(*backend, operation);
    EXPECT_LT(page_faults() - before, 20);  // Memory that each call maps afresh faults at least once a call.
  }
}

TEST(Matmul, IsRightAcrossBlocksInEachExtent) {
  const auto backend = make_cpu_backend(2);
  for (const DType dtype : kTypes) {
    for (const auto [m, n, k] : {std::array{2100, 9, 17}, {9, 2100, 17}, {20, 70, 4201}, {401, 70, 67}}) {
      expect_plain_result(*backend, dtype, {m, n, k, false, true, false, false});
      expect_plain_result(*backend, dtype, {m, n, k, false, false, true, false});
      expect_plain_result(*backend, dtype, {m, n, k, true, false, true, true});
    }
  }
}

TEST(Matmul, IsRightAfterMoreShapesThanItKeeps) {
  const auto backend = make_cpu_backend(1);
  for (int64_t i = 0; i < 320; ++i) expect_plain_result(*backend, DType::kFp32, {1 + i % 300, 3, 2});
}

TEST(Matmul, RefusesShapesThatDoNotFit) {
  std::array<float, 6> values{};
  const Tensor matrix = Tensor::dense(values.data(), DType::kFp32, 2, 3);
  EXPECT_THROW(make_cpu_backend(1)->run(op::Matmul{matrix, matrix, matrix}), Error);
}

TEST(AdamW, MomentsNeverDecayIntoSubnormalNumbers) {
  const auto backend = make_cpu_backend(1);
  Operands operands(*backend, Layout::kDense);
  auto op = std::get<op::AdamW>(adamw(DType::kFp32, 5, 1)(operands));
  op.beta2 = 0.9;
  for (int step = 0; step < 1200; ++step) {
    backend->run(op);
    ASSERT_NE(std::fpclassify(*op.first_moment.row<float>()), FP_SUBNORMAL);
    ASSERT_EQ(std::fpclassify(*op.second_moment.row<float>()), FP_NORMAL);
  }
  EXPECT_EQ(get(op.first_moment, 0, 0), 0);
}

// Training in fp16 finds an overflow in the gradient's norm, so no operation may hide one.
TEST(CpuBackend, PassesOnValuesThatAreNotFinite) {
  const auto backend = make_cpu_backend(1);
  for (const double bad : {std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::infinity()}) {
    for (const DType dtype : kTypes) {
      Operands operands(*backend, Layout::kDense);
      const auto attention =
          std::get<op::AttentionForward>(attention_forward(dtype, {.segments = packed_segments({{3}})})(operands));
      set(attention.attention.q, 0, 0, bad);
      backend->run(attention);
      EXPECT_FALSE(std::isfinite(get(attention.out, 0, 1))) << bad;

      const auto activation = std::get<op::ActivationBackward>(
          activation_backward({dtype, 1, 3}, op::Activation::kSilu, 1, true)(operands));
      set(activation.gate, 0, 0, bad);
      backend->run(activation);
      EXPECT_FALSE(std::isfinite(get(activation.up_gradient, 0, 0))) << bad;
    }
    Operands operands(*backend, Layout::kDense);
    const auto statistics = std::get<op::LogitStatistics>(logit_statistics(1, 1)(operands));
    set(statistics.logits, 0, 0, bad);
    backend->run(statistics);
    EXPECT_FALSE(std::isfinite(get(statistics.out, 0, 1))) << bad;
  }
}

}  // namespace
}  // namespace preftune::cases
