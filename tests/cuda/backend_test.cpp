// The module, and what the back end does besides its operations.
#include <gmock/gmock.h>

#include <cstdlib>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "cuda/loaded_module.h"

namespace preftune {
namespace {

using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Exact in fp32.
std::vector<float> counting(int64_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

// CUDA reads its environment once, so each of these needs a process of its own.
void expect_in_new_process(const char* variable, const char* value, int (*body)(), int status, const char* output) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((setenv(variable, value, 1), std::exit(body())), testing::ExitedWithCode(status), output);
}

TEST(Module, SaysWhyItSeesNoGpu) {
  const auto count = [] {
    std::string reason;
    const int devices = module_under_test().device_count(reason);
    fmt::print(stderr, "{}", reason);
    return devices;
  };
  expect_in_new_process("CUDA_VISIBLE_DEVICES", "", count, 0,
                        "no NVIDIA driver|CUDA_VISIBLE_DEVICES|update the driver");
}

TEST(Module, ThrowsErrorsThatTheProgramCanCatch) {
  EXPECT_THAT([] { module_under_test().open(1000); }, ThrowsMessage<Error>(HasSubstr("cudaGetDeviceProperties")));
}

TEST(EmulatedModule, RefusesAGpuOlderThanTuring) {
  if (std::getenv("PREFTUNE_CUDA_MODULE") != nullptr) GTEST_SKIP() << "it needs the emulator";
  const auto open = [] {
    try {
      module_under_test().open(0);
      return 0;
    } catch (const InputError& error) {
      fmt::print(stderr, "{}", error.what());
      return 2;
    }
  };
  expect_in_new_process("PREFTUNE_EMULATOR_SM", "70", open, 2, "sm_70.* is too old");
}

int open_and_tell_bf16() {
  try {
    const std::unique_ptr<Backend> gpu = module_under_test().open(0);
    return gpu->info().runs_bf16 || gpu->info().fast_bf16 ? 1 : 0;
  } catch (const Error& error) {
    fmt::print(stderr, "{}", error.what());
    return 2;
  }
}

#ifdef __SANITIZE_ADDRESS__
// But for three lines about the first fibre, whose stack the sanitizer does not know.
constexpr const char* kSilence = "^(==[^\n]*ASan[^\n]*\n[^\n]*\n[^\n]*/189\n)?$";
#else
constexpr const char* kSilence = "^$";
#endif

TEST(EmulatedModule, SaysWhenItWasBuiltForAnotherGpu) {
  if (std::getenv("PREFTUNE_CUDA_MODULE") != nullptr) GTEST_SKIP() << "it needs the emulator";
  expect_in_new_process("PREFTUNE_EMULATOR_CODE", "75", open_and_tell_bf16, 0, "cannot use bf16. Add 80 to CMAKE");
  expect_in_new_process("PREFTUNE_EMULATOR_CODE", "80", open_and_tell_bf16, 1, kSilence);
  expect_in_new_process("PREFTUNE_EMULATOR_CODE", "90", open_and_tell_bf16, 2, "no code for this GPU");
}

TEST(EmulatedModule, SharesAGpuAndSpoilsProductsOnRequest) {
  if (std::getenv("PREFTUNE_CUDA_MODULE") != nullptr) GTEST_SKIP() << "it needs the emulator";
  const auto square_three = [] {
    const std::unique_ptr<Backend> gpu = module_under_test().open(0);
    // Two columns, since the stand-in for cuBLASLt has no algorithm for rows of 4 bytes.
    const DeviceTensor three(*gpu, std::vector<float>{3, 0});
    const DeviceTensor square(*gpu, DType::kFp32, 1, 1);
    gpu->run(op::Matmul{*square, *three, *three, false, true});
    fmt::print(stderr, "{}", gpu->info().identity);
    return static_cast<int>(square.download()[0]);
  };
  expect_in_new_process("PREFTUNE_EMULATOR_GPU", "0", square_three, 9, "GPU-ffffffff-");
  expect_in_new_process("PREFTUNE_EMULATOR_FAULT", "product", square_three, 18, "GPU-");
}

class CudaBackend : public testing::Test {
 protected:
  std::unique_ptr<Backend> gpu = module_under_test().open(0);
};

TEST_F(CudaBackend, DescribesItsGpu) {
  const DeviceInfo& info = gpu->info();
  EXPECT_THAT(info.name, ContainsRegex(R"(\(sm_[0-9]+\), [0-9a-f]{4}:)"));
  EXPECT_THAT(info.identity, ContainsRegex("^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"));
  EXPECT_THAT(info.libraries, ContainsRegex(R"(^driver .*, cuBLASLt 1[0-9]\.[0-9]+\.[0-9]+, NCCL 2\.)"));
  EXPECT_FALSE(info.host_memory);
  EXPECT_GT(info.memory_bytes, int64_t{1} << 30);
  EXPECT_EQ(info.runs_bf16, info.name.find("sm_75") == std::string::npos);
  EXPECT_GT(gpu->peak_flops(DType::kFp32), 0);
  EXPECT_GT(gpu->peak_flops(DType::kFp16), gpu->peak_flops(DType::kFp32));
}

TEST_F(CudaBackend, GoesOnWorkingAfterMemoryRanOut) {
  EXPECT_EQ(gpu->allocate(int64_t{1} << 44), nullptr);
  const DeviceTensor values(*gpu, counting(3));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(values->data) % 256, 0);
  gpu->run(op::AddBias{*values, *DeviceTensor(*gpu, counting(3))});
  EXPECT_THAT(values.download(), ElementsAre(0, 2, 4));
}

TEST_F(CudaBackend, CountsItsAllocationsAsNotFree) {
  const int64_t before = gpu->free_bytes();
  EXPECT_LT(before, gpu->info().memory_bytes);
  const DeviceTensor taken(*gpu, DType::kFp32, 1, int64_t{1} << 26);
  EXPECT_LE(gpu->free_bytes(), before - taken->bytes() / 2);  // A real GPU hands memory out in large pieces.
}

TEST_F(CudaBackend, TakesEitherRefusalToPinAsALackOfMemory) {
  if (!is_emulated(*gpu)) GTEST_SKIP() << "a real host that overcommits would try to pin so much";
  EXPECT_EQ(gpu->allocate_pinned(int64_t{1} << 36), nullptr);
  EXPECT_EQ(gpu->allocate_pinned(int64_t{1} << 44), nullptr);
  EXPECT_THAT(DeviceTensor(*gpu, counting(2)).download(), ElementsAre(0, 1));
}

TEST_F(CudaBackend, WorksOnPinnedMemoryInPlaceAndInOrder) {
  constexpr int64_t kBytes = 12 * sizeof(float);
  const std::shared_ptr<void> memory(gpu->allocate_pinned(kBytes), [&](void* p) { gpu->release_pinned(p, kBytes); });
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
  const Tensor pinned = Tensor::dense(memory.get(), DType::kFp32, 4, 3);
  const auto row = [&](int64_t index) { return pinned.slice_rows({index, index + 1}); };
  const DeviceTensor device(*gpu, std::vector<float>{7, 8, 9});

  gpu->run(op::Zero{pinned});
  gpu->upload(row(0), view_of(counting(3)));
  gpu->run(op::Copy{row(1), *device});
  gpu->run(op::Copy{row(2), row(0)});
  gpu->run(op::Scale{row(2), row(2), 2});
  gpu->run(op::Copy{*device, row(2)});
  std::vector<float> host(12);
  gpu->download(view_of(host).reshaped(4, 3), pinned);
  EXPECT_THAT(host, ElementsAre(0, 1, 2, 7, 8, 9, 0, 2, 4, 0, 0, 0));
  EXPECT_THAT(device.download(), ElementsAre(0, 2, 4));
}

TEST_F(CudaBackend, LeavesTheHostSideFreeAfterAnUpload) {
  const DeviceTensor device(*gpu, DType::kFp32, 1, 500);
  std::vector<float> host(1);
  for (int64_t i = 0; i < device->cols; ++i) {
    host[0] = static_cast<float>(i);
    gpu->upload(device->slice_cols({i, i + 1}), view_of(host));
  }
  EXPECT_EQ(device.download(), counting(device->cols));
}

TEST_F(CudaBackend, MovesMoreThanItsPinnedRingHolds) {
  const std::vector<float> values = counting(11'000'003);
  EXPECT_TRUE(DeviceTensor(*gpu, values).download() == values);
}

TEST_F(CudaBackend, MovesSlicesOfWiderTensors) {
  // Many rows in a piece, several pieces of rows, and several pieces in a row.
  for (const auto& [rows, cols] : {std::pair<int64_t, int64_t>{7, 5}, {1100, 1000}, {2, 1'100'000}}) {
    const DeviceTensor device(*gpu, DType::kFp32, rows, cols + 3);
    const Tensor slice = device->slice_cols({1, cols + 1});
    const std::vector<float> sent = counting(rows * (cols + 2));
    const auto in = [&, rows = rows, cols = cols](const std::vector<float>& host) {
      return view_of(host).reshaped(rows, cols + 2).slice_cols({0, cols});
    };
    gpu->run(op::Zero{*device});
    gpu->upload(slice, in(sent));

    std::vector<float> expected(device->size());
    convert_on_host(view_of(expected).reshaped(rows, cols + 3).slice_cols({1, cols + 1}), in(sent));
    EXPECT_TRUE(device.download() == expected) << rows << " x " << cols;

    std::vector<float> received = counting(std::ssize(sent));
    convert_on_host(in(received), in(std::vector<float>(sent.size())));
    gpu->download(in(received), slice);
    EXPECT_TRUE(received == sent) << rows << " x " << cols;
  }
}

TEST_F(CudaBackend, MultipliesMoreShapesThanItKeepsPlansFor) {
  constexpr int64_t kShapes = 1100;
  const DeviceTensor ones(*gpu, std::vector<float>(kShapes, 1));
  const DeviceTensor total(*gpu, std::vector<float>{0});
  for (int64_t k = 1; k <= kShapes; ++k) {
    const Tensor factor = ones->slice_cols({0, k});
    gpu->run(op::Matmul{*total, factor, factor, false, true, true});
  }
  EXPECT_THAT(total.download(), ElementsAre(kShapes * (kShapes + 1) / 2));
}

TEST_F(CudaBackend, AddressesElementsBeyond32Bits) {
  // Only two short rows of it are touched.
  constexpr int64_t kStride = (int64_t{1} << 31) + 8;
  const DeviceTensor huge(*gpu, DType::kFp16, 1, kStride + 16);
  const Tensor rows{huge->data, DType::kFp16, 2, 16, kStride};
  const DeviceTensor bias(*gpu, std::vector<float>(16, 3));
  const DeviceTensor sums(*gpu, std::vector<float>(16, 0));
  gpu->run(op::Zero{rows});
  gpu->run(op::AddBias{rows, *bias});
  gpu->run(op::SumRows{*sums, rows});
  EXPECT_THAT(sums.download(), Each(6));

  const DeviceTensor wide(*gpu, DType::kFp32, 2, 16);
  std::vector<uint16_t> halves(32);
  const Tensor host = Tensor::dense(halves.data(), DType::kFp16, 2, 16);
  convert_on_host(host, view_of(counting(32)).reshaped(2, 16));
  gpu->upload(rows, host);
  gpu->run(op::Copy{*wide, rows});
  EXPECT_EQ(wide.download(), counting(32));
  std::vector<uint16_t> back(32);
  gpu->download(Tensor::dense(back.data(), DType::kFp16, 2, 16), rows);
  EXPECT_EQ(back, halves);
}

TEST_F(CudaBackend, RefusesOperandsOfTheWrongTypeOrShape) {
  const DeviceTensor wide(*gpu, counting(8));
  const DeviceTensor narrow(*gpu, counting(8), DType::kFp16);
  const auto refused = [](const char* part) { return ThrowsMessage<Error>(HasSubstr(part)); };
  EXPECT_THAT([&] { gpu->run(op::AddBias{*wide, *narrow}); }, refused("type"));
  EXPECT_THAT([&] { gpu->run(op::Copy{*wide, narrow->slice_cols({0, 7})}); }, refused("shape"));
  EXPECT_THAT([&] { gpu->run(op::Matmul{*wide, *wide, *wide}); }, refused("extents"));
  EXPECT_THAT([&] { gpu->upload(*narrow, view_of(counting(8))); }, refused("type"));
}

}  // namespace
}  // namespace preftune
