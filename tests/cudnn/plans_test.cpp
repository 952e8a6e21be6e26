#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <string>
#include <tuple>

#include "base/error.h"
#include "cuda/cudnn.h"
#include "cudnn/deviceless_cudnn.h"

namespace preftune::cuda {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::UnorderedElementsAre;

DevicelessCudnn& deviceless() {
  static DevicelessCudnn* const state = [] {
    if (dlopen(PREFTUNE_EMPTY_DRIVER, RTLD_NOW | RTLD_LOCAL) == nullptr) throw Error("{}", dlerror());
    void* library = dlopen(PREFTUNE_DEVICELESS_CUDNN, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) throw Error("{}", dlerror());
    return reinterpret_cast<decltype(deviceless_cudnn)*>(dlsym(library, "deviceless_cudnn"))();
  }();
  return *state;
}

constexpr RaggedShape kGrouped{.sequences = 8,
                               .longest = 1024,
                               .heads = 32,
                               .kv_heads = 8,
                               .head_size = 128,
                               .scale = 0.088F,
                               .q_stride = 6208,
                               .out_stride = 4160};

// Each stride differs from the others, so that it tells its tensor.
RaggedShape backward_of(RaggedShape shape) {
  shape.backward = true;
  shape.q_gradient_stride = shape.q_stride + 8;
  shape.out_gradient_stride = shape.out_stride + 8;
  return shape;
}

class CudnnLibrary : public testing::Test {
 protected:
  // The real library cannot start without a GPU, but the attempt loads what NVRTC needs, as it does in a job.
  static void SetUpTestSuite() {
    deviceless() = {};
    setenv("PREFTUNE_CUDNN_LIBRARY", PREFTUNE_REAL_CUDNN, 1);
    std::string reason;
    EXPECT_EQ(load_cudnn(reason), nullptr);
    EXPECT_THAT(reason, HasSubstr("cannot start"));
  }

  CudnnLibrary() {
    deviceless() = {};
    setenv("PREFTUNE_CUDNN_LIBRARY", PREFTUNE_DEVICELESS_CUDNN, 1);
    unsetenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT");
  }

  Cudnn& library() {
    if (!library_) library_ = load_cudnn(reason_);
    if (!library_) throw Error("{}", reason_);
    return *library_;
  }

  std::unique_ptr<CudnnPlan> plan(const RaggedShape& shape) {
    std::unique_ptr<CudnnPlan> plan = library().plan(shape, reason_);
    if (!plan) throw Error("{}", reason_);
    return plan;
  }

  std::string why_no_plan(const RaggedShape& shape) { return library().plan(shape, reason_) ? "" : reason_; }
  std::string why_no_library() { return load_cudnn(reason_) ? "" : reason_; }

 private:
  std::unique_ptr<Cudnn> library_;
  std::string reason_;
};

TEST_F(CudnnLibrary, TellsItsVersion) {
  EXPECT_THAT(library().version(), testing::MatchesRegex(R"(9\.[0-9]+\.[0-9]+)"));
}

TEST_F(CudnnLibrary, GivesItsHandleBack) {
  EXPECT_EQ(why_no_library(), "");
  EXPECT_EQ(deviceless().handles, 0);
}

TEST_F(CudnnLibrary, AMissingLibraryHasAReason) {
  setenv("PREFTUNE_CUDNN_LIBRARY", PREFTUNE_SOURCE_DIR "/missing/libcudnn.so.9", 1);
  EXPECT_THAT(why_no_library(), AllOf(HasSubstr("missing/libcudnn.so.9"), HasSubstr("LD_LIBRARY_PATH")));
}

TEST_F(CudnnLibrary, AnotherLibraryHasAReason) {
  setenv("PREFTUNE_CUDNN_LIBRARY", PREFTUNE_EMPTY_DRIVER, 1);
  EXPECT_THAT(why_no_library(), HasSubstr("cudnnGetVersion"));
}

TEST_F(CudnnLibrary, AnOldVersionIsRefused) {
  deviceless().claimed_version = 91801;
  EXPECT_THAT(why_no_library(), HasSubstr("cuDNN 9.18.1 is older than 9.19.0"));
}

TEST_F(CudnnLibrary, AFailureToStartHasAReason) {
  deviceless().starts = false;
  EXPECT_THAT(why_no_library(), HasSubstr("CUDNN_STATUS_NOT_INITIALIZED"));
}

TEST_F(CudnnLibrary, GpusWithoutADeterministicBackwardPassAreRefused) {
  for (const int architecture : {75, 80, 89, 120}) {
    deviceless().architecture = architecture;
    EXPECT_THAT(why_no_library(), HasSubstr(fmt::format("sm_{}", architecture)));
  }
}

TEST_F(CudnnLibrary, UnsupportedShapesHaveReasons) {
  const auto refusal = [&](auto field, auto value) {
    RaggedShape shape = backward_of(kGrouped);
    shape.heads = 8;
    shape.*field = value;
    return why_no_plan(shape);
  };
  EXPECT_THAT(refusal(&RaggedShape::head_size, 512),
              AllOf(HasSubstr("backward pass for 8 heads of 512 on sm_90"), HasSubstr("256"), Not(HasSubstr("\n"))));
  EXPECT_THAT(refusal(&RaggedShape::head_size, 100), HasSubstr("multiple of 8"));
  EXPECT_THAT(refusal(&RaggedShape::kv_heads, 3), HasSubstr("heads"));
  EXPECT_THAT(refusal(&RaggedShape::kv_heads, 0), HasSubstr("empty"));
  EXPECT_THAT(refusal(&RaggedShape::dtype, DType::kFp32), HasSubstr("only bf16 and fp16"));
  EXPECT_THAT(refusal(&RaggedShape::longest, 1000), HasSubstr("no multiple of 128"));
  EXPECT_THAT(refusal(&RaggedShape::q_stride, 6212), HasSubstr("alignment"));
  EXPECT_THAT(refusal(&RaggedShape::q_gradient_stride, 0), HasSubstr("overlap"));
}

struct Case {
  const char* name;
  RaggedShape shape;
};

const Case kCases[] = {
    {"Grouped", kGrouped},
    {"Long",
     {.sequences = 2,
      .longest = 8192,
      .heads = 4,
      .kv_heads = 1,
      .head_size = 128,
      .q_stride = 6208,
      .out_stride = 4160}},
    {"Window",
     {.sequences = 4,
      .longest = 2048,
      .heads = 8,
      .kv_heads = 4,
      .head_size = 128,
      .window = 511,
      .q_stride = 2048,
      .out_stride = 1024}},
    {"Fp16HeadsOf64",
     {.dtype = DType::kFp16,
      .sequences = 32,
      .longest = 256,
      .heads = 12,
      .kv_heads = 12,
      .head_size = 64,
      .q_stride = 2304,
      .out_stride = 768}},
};

class CudnnPlans : public CudnnLibrary, public testing::WithParamInterface<std::tuple<int, Case>> {
 protected:
  int64_t workspace_of(const RaggedShape& shape) {
    const auto start = std::chrono::steady_clock::now();
    const int64_t bytes = plan(shape)->workspace_bytes();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    fmt::print("cuDNN {}, sm_{}, {}, {}: {:.2f} MiB of workspace, planned in {:.1f} s\n", library().version(),
               deviceless().architecture, std::get<Case>(GetParam()).name, shape.backward ? "backward" : "forward",
               bytes / 0x1p20, taken.count());
    return bytes;
  }
};

TEST_P(CudnnPlans, BuildWithTheExpectedWorkspace) {
  constexpr int64_t kSlack = 1 << 20;
  const int architecture = deviceless().architecture = std::get<int>(GetParam());
  const RaggedShape& shape = std::get<Case>(GetParam()).shape;
  EXPECT_LE(workspace_of(shape), kSlack);

  // For each query, an fp32 sum, and on sm_90 a 16-bit score for each key. Grouped heads add both gradients of the
  // keys and values for each query head, in at most 32 bits.
  const int64_t rows = int64_t{shape.sequences} * shape.heads * shape.longest;
  const int64_t least = rows * (4 + (architecture == 90 ? 2 * shape.longest : 0));
  const int64_t ungrouped = shape.heads == shape.kv_heads ? 0 : rows * shape.head_size * 2 * 4;
  EXPECT_THAT(workspace_of(backward_of(shape)), AllOf(testing::Ge(least), testing::Le(least + ungrouped + kSlack)));
}

INSTANTIATE_TEST_SUITE_P(, CudnnPlans, testing::Combine(testing::Values(90, 100), testing::ValuesIn(kCases)),
                         [](const testing::TestParamInfo<std::tuple<int, Case>>& test) {
                           return fmt::format("Sm{}{}", std::get<int>(test.param), std::get<Case>(test.param).name);
                         });

// Nothing reads the operands, so they need only addresses of their own.
class CudnnRuns : public CudnnLibrary {
 protected:
  template <class T = void>
  T* address() {
    return reinterpret_cast<T*>(&memory_.at(256 * taken_++));
  }

  RaggedOperands::Ragged ragged() { return {address(), address<int64_t>()}; }

  RaggedOperands forward_operands() {
    return {address<int32_t>(), address<int32_t>(), ragged(), ragged(), ragged(), ragged(), address<float>()};
  }

  static void expect_per_query(const RaggedOperands::Ragged& operand, int64_t stride) {
    const BoundTensor& bound = deviceless().last_run.tensors.at(operand.data);
    EXPECT_THAT(bound.extents, ElementsAre(8, 32, 1024, 128));
    EXPECT_THAT(bound.strides, ElementsAre(1024 * stride, 128, stride, 1));
    EXPECT_EQ(bound.offsets, operand.offsets);
  }

  // The frontend transposes some of these.
  static void expect_per_key(const RaggedOperands::Ragged& operand) {
    const BoundTensor& bound = deviceless().last_run.tensors.at(operand.data);
    EXPECT_THAT(bound.extents, UnorderedElementsAre(8, 8, 1024, 128));
    EXPECT_THAT(bound.strides, UnorderedElementsAre(1024 * 1024, 128, 1024, 1));
    EXPECT_EQ(bound.offsets, operand.offsets);
  }

  void run_and_expect_forward_operands(CudnnPlan& plan, const RaggedOperands& operands) {
    void* const workspace = address();
    cudaStream_t stream = address<CUstream_st>();
    plan.run(operands, workspace, stream);
    const RecordedRun& run = deviceless().last_run;
    EXPECT_EQ(run.stream, stream);
    EXPECT_GE(run.workspace, workspace);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(run.workspace) % 256, 0);
    expect_per_query(operands.q, kGrouped.q_stride);
    expect_per_query(operands.out, kGrouped.out_stride);
    expect_per_key(operands.k);
    expect_per_key(operands.v);
    EXPECT_THAT(run.tensors.at(operands.query_counts).extents, ElementsAre(8, 1, 1, 1));
    EXPECT_THAT(run.tensors.at(operands.key_counts).extents, ElementsAre(8, 1, 1, 1));
    EXPECT_THAT(run.tensors.at(operands.log_sum_exp).strides, ElementsAre(32 * 1024, 1024, 1, 1));
    EXPECT_EQ(run.tensors.at(operands.log_sum_exp).offsets, nullptr);
  }

 private:
  alignas(256) std::array<std::byte, 256 * 64> memory_{};
  size_t taken_ = 0;
};

TEST_F(CudnnRuns, EachForwardPassBindsItsOwnOperands) {
  const std::unique_ptr<CudnnPlan> forward = plan(kGrouped);
  run_and_expect_forward_operands(*forward, forward_operands());
  run_and_expect_forward_operands(*forward, forward_operands());
}

TEST_F(CudnnRuns, ABackwardPassBindsTheGradientsTooWhichMayShareOffsets) {
  const RaggedShape shape = backward_of(kGrouped);
  RaggedOperands operands = forward_operands();
  operands.out_gradient = ragged();
  operands.q_gradient = ragged();
  operands.k_gradient = ragged();
  operands.v_gradient = {address(), operands.v.offsets};
  run_and_expect_forward_operands(*plan(shape), operands);
  expect_per_query(operands.out_gradient, shape.out_gradient_stride);
  expect_per_query(operands.q_gradient, shape.q_gradient_stride);
  expect_per_key(operands.k_gradient);
  expect_per_key(operands.v_gradient);
}

TEST_F(CudnnRuns, FailuresAreErrors) {
  const std::unique_ptr<CudnnPlan> forward = plan(kGrouped);
  const auto fails_with = [&](const RaggedOperands& operands, const char* words) {
    EXPECT_THAT(
        [&] { forward->run(operands, address(), nullptr); },
        testing::ThrowsMessage<Error>(AllOf(HasSubstr("cuDNN failed in attention's forward pass"), HasSubstr(words))));
  };
  RaggedOperands operands = forward_operands();
  operands.q.data = static_cast<char*>(operands.q.data) + 2;
  fails_with(operands, "not aligned");
  operands.q.data = nullptr;
  fails_with(operands, "every operand");
  deviceless().runs = false;
  fails_with(forward_operands(), "CUDNN_STATUS_EXECUTION_FAILED");
}

}  // namespace
}  // namespace preftune::cuda

// All that the code under test takes from the CUDA runtime.

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const int architecture = preftune::cuda::deviceless().architecture;
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? architecture / 10 : architecture % 10;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return "an error"; }
