#include "backend/memory_pool.h"

#include <gmock/gmock.h>

#include "backend/device.h"
#include "base/error.h"
#include "base/random.h"
#include "cpu/cpu_backend.h"

namespace preftune {
namespace {

constexpr int64_t kMebiFloats = 1 << 18;

class MemoryPoolTest : public testing::Test {
 protected:
  Buffer mebibytes(int64_t count) { return device_.empty(DType::kFp32, count, kMebiFloats); }

  Device device_{make_cpu_backend(1), DType::kFp32};
};

TEST_F(MemoryPoolTest, LiveBuffersNeverOverlapAndFreedOnesJoinAgain) {
  const RandomStream random(7);
  std::vector<Buffer> live(20);
  for (uint64_t i = 0; i < 2000; ++i) {
    Buffer& slot = live[random.bits(2 * i) % live.size()];
    slot = device_.empty(DType::kBf16, 1, 1 + static_cast<int64_t>(random.bits(2 * i + 1) % 500000));
    ASSERT_EQ(reinterpret_cast<uintptr_t>(slot.data) % 256, 0U);
    for (const Buffer& other : live) {
      if (&other == &slot || other.empty()) continue;
      ASSERT_TRUE(other.address(1) <= slot.data || slot.address(1) <= other.data);
    }
  }
  live.clear();
  const int64_t reserved = device_.pool().reserved_bytes();
  const Buffer whole = device_.empty(DType::kFp32, 1, reserved / 4);
  EXPECT_EQ(device_.pool().reserved_bytes(), reserved);
}

TEST_F(MemoryPoolTest, ThePeakCountsOnlyWhatIsLiveAtOnce) {
  {
    const Buffer a = mebibytes(3);
    const Buffer b = mebibytes(2);
  }
  const Buffer c = mebibytes(4);
  EXPECT_EQ(device_.pool().peak_bytes(), 5 << 20);
}

TEST_F(MemoryPoolTest, EverLargerRequestsDoNotPileUpSlabs) {
  for (int64_t size = 64; size <= 640; size += 64) mebibytes(size);
  EXPECT_EQ(device_.pool().reserved_bytes(), 640 << 20);
}

TEST_F(MemoryPoolTest, RunningOutSaysWhatToChange) {
  EXPECT_THAT([&] { mebibytes(int64_t{1} << 36); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("tensor_parallel_size")));
}

}  // namespace
}  // namespace preftune
