// Token accuracy compares a label's logit with the largest, so the two must have the same bits.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "base/random.h"
#include "cpu/cpu_backend.h"
#include "cuda/loaded_module.h"

namespace preftune {
namespace {

TEST(LogitStatistics, TheLikeliestLabelsLogitIsExactlyTheLargest) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kCols = 1301;
  std::vector<float> values(kRows * kCols);
  for (size_t i = 0; i < values.size(); ++i) values[i] = 3 * RandomStream(0).normal(i);
  std::vector<int32_t> likeliest;
  for (auto row = values.begin(); row != values.end(); row += kCols) {
    likeliest.push_back(static_cast<int32_t>(std::max_element(row, row + kCols) - row));
  }

  for (const auto& backend : {make_cpu_backend(1), module_under_test().open(0)}) {
    const DeviceTensor logits(*backend, values);
    const DeviceTensor labels(*backend, DType::kInt32, 1, kRows);
    const DeviceTensor out(*backend, DType::kFp32, kRows, 4);
    backend->upload(*labels, view_of(likeliest));
    for (const float soft_cap : {0.0F, 4.0F, 30.0F}) {
      for (const float scale : {1.0F, 1 / 0.7F}) {
        backend->run(op::LogitStatistics{*out, logits->reshaped(kRows, kCols), *labels, soft_cap, scale});
        const std::vector<float> statistics = out.download();
        for (int64_t row = 0; row < kRows; ++row) {
          EXPECT_EQ(statistics[4 * row + 2], statistics[4 * row])
              << backend->info().name << ", cap " << soft_cap << ", scale " << scale;
        }
      }
    }
  }
}

}  // namespace
}  // namespace preftune
