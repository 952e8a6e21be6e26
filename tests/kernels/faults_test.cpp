// Each kernel here has a planted fault that a GPU might let pass, and the emulator must not.
#include <gmock/gmock.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <set>
#include <vector>

#include "base/error.h"
#include "cuda/device.cuh"
#include "emulator/runtime.h"
#include "kernels/device_vector.h"

namespace preftune::cuda {
namespace {

using testing::Each;
using testing::IsNan;
using testing::KilledBySignal;

constexpr int kThreads = 64;
constexpr int kSharedBytes = 16 * kThreads;

using Kernel = void (*)(float*);

// The kernel gets a float for each thread, and a uint4 of shared memory.
std::vector<float> run(Kernel kernel, dim3 grid = 1, dim3 block = kThreads, size_t shared_bytes = kSharedBytes) {
  const Stream stream = make_stream(Priority::kNormal);
  const DeviceVector<float> values(std::vector<float>(kThreads, 1));
  launch(kernel, grid, block, shared_bytes, stream.get(), values.data());
  return values.download();
}

std::vector<float> run_in_order(const char* order, Kernel kernel, dim3 grid = 1) {
  setenv("PREFTUNE_EMULATOR_ORDER", order, 1);
  std::vector<float> values = run(kernel, grid);
  unsetenv("PREFTUNE_EMULATOR_ORDER");
  return values;
}

class PlantedFault : public testing::Test {
 protected:
  // A death test starts the program afresh, so it can choose its own architecture.
  PlantedFault() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(PlantedFault, SharedMemoryIsNanInEveryNewBlock) {
  const Kernel kernel = [](float* values) {
    values[threadIdx.x] = dyn_smem<float>()[threadIdx.x];
    dyn_smem<float>()[threadIdx.x] = 1;
  };
  EXPECT_THAT(run(kernel, 2), Each(IsNan()));
}

template <bool kBarrier, int kWriter>
void broadcast(float* values) {
  if (threadIdx.x == kWriter) *dyn_smem<float>() = 2;
  if (kBarrier) __syncthreads();
  values[threadIdx.x] = *dyn_smem<float>();
}

TEST_F(PlantedFault, AMissingBarrierShowsInOneOfTheOrders) {
  for (const char* order : {"forward", "reversed", "shuffled"}) {
    EXPECT_THAT(run_in_order(order, broadcast<true, 0>), Each(2)) << order;
  }
  EXPECT_THAT(run_in_order("forward", broadcast<false, 0>), Each(2));
  EXPECT_THAT(run_in_order("reversed", broadcast<false, 0>)[1], IsNan());
  EXPECT_THAT(run_in_order("forward", broadcast<false, kThreads - 1>)[0], IsNan());
}

TEST_F(PlantedFault, AWarpBarrierDoesNotHoldBackOtherWarps) {
  const Kernel kernel = [](float* values) {
    dyn_smem<float>()[threadIdx.x] = 2;
    __syncwarp();
    values[threadIdx.x] = dyn_smem<float>()[threadIdx.x ^ 32];
  };
  EXPECT_THAT(run(kernel)[0], IsNan());
}

TEST_F(PlantedFault, RelianceOnTheOrderOfBlocksShows) {
  const Kernel kernel = [](float* values) {
    if (threadIdx.x == 0) values[1 + blockIdx.x] = values[0]++;
  };
  std::set<std::vector<float>> results;
  for (const char* order : {"forward", "reversed", "shuffled"}) results.insert(run_in_order(order, kernel, 20));
  EXPECT_EQ(results.size(), 3);
  EXPECT_DEATH(run_in_order("backward", kernel), "use forward, reversed or shuffled");
}

template <bool kCommit, int kPending>
void read_copy(float* values) {
  float* own = dyn_smem<float>() + threadIdx.x;
  *own = 5;
  cp_async<4>(own, values + threadIdx.x, true);
  if (kCommit) cp_commit();
  cp_wait<kPending>();
  const float seen = *own;
  cp_commit();
  cp_wait<0>();
  values[threadIdx.x] = seen;
}

TEST_F(PlantedFault, ACopyIsNanUntilItsWait) {
  EXPECT_THAT(run(read_copy<true, 0>), Each(1));
  EXPECT_THAT(run(read_copy<true, 1>), Each(IsNan()));
  EXPECT_THAT(run(read_copy<false, 0>), Each(IsNan()));
}

TEST_F(PlantedFault, ACopyMustNotOutliveItsBlock) {
  EXPECT_DEATH(run([](float* values) { cp_async<16>(dyn_smem<uint4>() + threadIdx.x, values, true); }), "in flight");
}

TEST_F(PlantedFault, AllThreadsMustMeetAtOneBarrier) {
  const Kernel early_return = [](float*) {
    if (threadIdx.x < 32) __syncthreads();
  };
  const Kernel two_barriers = [](float*) {
    if (threadIdx.x < 32) __syncthreads();
    if (threadIdx.x >= 32) __syncthreads();
  };
  EXPECT_DEATH(run(early_return), "divergent block: this thread has returned, but another waits at .*faults_test.cpp");
  EXPECT_DEATH(run(two_barriers), "divergent block: this thread waits");
}

TEST_F(PlantedFault, AWarpOperationNeedsAllItsLanes) {
  const Kernel lane_missing = [](float* values) {
    if (threadIdx.x != 7) values[threadIdx.x] = __shfl_xor_sync(0xFFFFFFFF, 1.0F, 1);
  };
  EXPECT_DEATH(run(lane_missing), "thread .7, 0, 0.: divergent warp");
  EXPECT_DEATH(run([](float*) { __syncwarp(); }, 1, 40), "fewer than 32");
  EXPECT_DEATH(run([](float*) { __syncwarp(0xFFFF); }), "all 32 lanes");
}

TEST_F(PlantedFault, AnOverrunMeetsAGuardPage) {
  EXPECT_EXIT(run([](float*) { dyn_smem<uint4>()[threadIdx.x + 1] = {}; }), KilledBySignal(SIGSEGV), "");
  EXPECT_EXIT(run([](float* values) { values[threadIdx.x + 1] = 0; }), KilledBySignal(SIGSEGV), "");
}

TEST_F(PlantedFault, AMisalignedAccessEndsTheRun) {
  const Kernel vector = [](float* values) { values[0] = reinterpret_cast<float4*>(values + 1)->x; };
  const Kernel matrix = [](float*) {
    uint32_t registers[4];
    ldmatrix(registers, dyn_smem<float>() + 2);
  };
  EXPECT_DEATH(run(vector), "");
  EXPECT_DEATH(run(matrix), "ldmatrix at a misaligned");
  EXPECT_DEATH(run([](float* values) { cp_async<16>(dyn_smem<float>(), values + 2, true); }), "from a misaligned");
  EXPECT_DEATH(run([](float* values) { cp_async<16>(dyn_smem<float>() + 2, values, true); }), "misaligned shared");
}

TEST_F(PlantedFault, SharedOperandsMustBeInSharedMemory) {
  const Kernel from_global = [](float* values) {
    uint32_t registers[4];
    ldmatrix_transposed(registers, values);
  };
  EXPECT_DEATH(run(from_global), "ldmatrix outside");
  EXPECT_DEATH(run([](float* values) { cp_async<16>(dyn_smem<uint4>() + kThreads, values, true); }),
               "cp.async outside");
}

TEST_F(PlantedFault, AHostPointerIsNoArgument) {
  struct View {
    float* data;
  };
  const Stream stream = make_stream(Priority::kNormal);
  float on_host = 0;
  EXPECT_DEATH(launch(+[](float*) {}, 1, 1, 0, stream.get(), &on_host), "host pointer");
  EXPECT_DEATH(launch(+[](View) {}, 1, 1, 0, stream.get(), View{&on_host}), "host pointer");
}

TEST_F(PlantedFault, ALaunchBeyondTheLimitsIsRefused) {
  const Kernel idle = [](float*) {};
  EXPECT_NO_THROW(run(idle, {70000, 1, 1}, 1, 0));
  EXPECT_NO_THROW(run(idle, 1, 1024, emulator::shared_bytes_limit()));
  EXPECT_THROW(run(idle, 0), Error);
  EXPECT_THROW(run(idle, {1, 65536, 1}), Error);
  EXPECT_THROW(run(idle, {1, 1, 65536}), Error);
  EXPECT_THROW(run(idle, 1, {32, 33, 1}), Error);
  EXPECT_THROW(run(idle, 1, {1, 1, 65}), Error);
  EXPECT_THROW(run(idle, 1, 1, emulator::shared_bytes_limit() + 1), Error);
}

TEST_F(PlantedFault, TuringHasNoBf16Products) {
  const Kernel kernel = [](float*) {
    float sums[4] = {};
    mma<__nv_bfloat16>(sums, {0, 0, 0, 0}, 0, 0);
  };
  EXPECT_DEATH((setenv("PREFTUNE_EMULATOR_SM", "75", 1), run(kernel)), "bf16 needs sm_80");
}

}  // namespace
}  // namespace preftune::cuda
