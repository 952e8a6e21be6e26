#include "runtime/machine.h"

#include <gtest/gtest.h>

namespace preftune::runtime {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

TEST(Machine, MfuDividesByTheDataSheetsPeak) {
  constexpr double kAtHighestClock = 132 * 1.98e9 * 4096;
  EXPECT_EQ(gpu_peak_flops("NVIDIA H100 80GB HBM3 (sm_90), 0000:1b:00.0", DType::kBf16, kAtHighestClock), 989e12);
  EXPECT_EQ(gpu_peak_flops("NVIDIA H100 NVL (sm_90)", DType::kFp16, kAtHighestClock), 835e12);
  EXPECT_EQ(gpu_peak_flops("NVIDIA H200 (sm_90)", DType::kFp32, kAtHighestClock), 67e12);
}

TEST(Machine, AnUnknownCardOrAPartOfOneHasThePeakOfItsMultiprocessors) {
  EXPECT_EQ(gpu_peak_flops("NVIDIA RTX 9000 (sm_120)", DType::kBf16, 400e12), 400e12);
  EXPECT_EQ(gpu_peak_flops("NVIDIA A100-SXM4-80GB MIG 1g.10gb (sm_80)", DType::kBf16, 40e12), 40e12);
}

TEST(Machine, APlanLeavesOtherProcessesTheirMemory) {
  const Machine gpu = gpu_machine("A100").value();
  const int64_t free = 30000 * kMiB;
  EXPECT_EQ(usable_gpu_memory(gpu.memory, free, 1) - gpu.overhead(0), free - kLateCudaBytes);
  EXPECT_EQ(usable_gpu_memory(gpu.memory, gpu.memory - 450 * kMiB, 1), gpu.memory);
}

}  // namespace
}  // namespace preftune::runtime
