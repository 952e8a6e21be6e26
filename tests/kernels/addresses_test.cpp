// Offsets past 32 bits, which no tensor in a test is large enough to reach.
#include <gtest/gtest.h>

#include <cstdint>

#include "cuda/attention_flash.cuh"

namespace preftune::cuda {
namespace {

TEST(FlashAddresses, ReachPastFourGibibytes) {
  __half first{};
  const Tensor tensor{&first, DType::kFp16, INT32_MAX, 64, INT32_MAX - 7};
  for (const int row : {1, 3, 1 << 20}) {
    EXPECT_EQ(row_address(Matrix<__half>(tensor), row, 8), tensor.address(row, 8)) << row;
  }
}

}  // namespace
}  // namespace preftune::cuda
