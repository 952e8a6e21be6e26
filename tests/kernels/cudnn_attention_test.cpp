// Our gathering and scattering round cuDNN, with the emulator's stand-in for the library.
#include "cuda/cudnn_attention.h"

#include <gmock/gmock.h>

#include <optional>

#include "cases/builders.h"
#include "cuda/cuda_backend.h"
#include "emulator/counts.h"

namespace preftune::cases {
namespace {

using Use = VendorAttention::Use;

class CudnnCalls : public testing::Test {
 protected:
  void open(int64_t most_bytes = VendorAttention::kMostWorkspaceBytes) {
    std::string reason;
    cudnn.emplace(cuda::load_cudnn(reason), streams, most_bytes);
    cudnn->set_use(Use::kOnTrial);
  }

  // The calls of the library for the case's pass, after a comparison with float64. Zero if the pass is left.
  int64_t calls(const Prepare& prepare, DType dtype = DType::kFp16) {
    Operands operands(*gpu, Layout::kPadded);
    const Operation operation = prepare(operands);
    gpu->synchronize();
    const int64_t before = emulator::counts().cudnn_calls;
    const auto* forward = std::get_if<op::AttentionForward>(&operation);
    const bool ran = forward != nullptr ? cudnn.value().try_to_run(*forward)
                                        : cudnn.value().try_to_run(std::get<op::AttentionBackward>(operation));
    streams.wait_until_idle();
    if (ran) {
      EXPECT_EQ(compare(operands.download(), run_plain({"", dtype, Layout::kPadded, prepare})), "");
    }
    return emulator::counts().cudnn_calls - before;
  }

  std::pair<int64_t, int64_t> both(const AttentionShape& shape, DType dtype = DType::kFp16) {
    return {calls(attention_forward(dtype, shape), dtype), calls(attention_backward(dtype, shape), dtype)};
  }

  std::unique_ptr<Backend> gpu = cuda::make_backend(0);
  cuda::Streams streams;
  std::optional<cuda::CudnnAttention> cudnn;
};

using testing::Pair;

TEST_F(CudnnCalls, SharedPromptsGroupsAndWindowsAgreeWithFloat64) {
  open();
  const auto rows = packed_segments({{37, 30, 5, 1}, {9}, {20, 3}});
  EXPECT_THAT(both({.segments = rows, .head_size = 16, .heads = 6, .group_size = 3, .fused = true}), Pair(1, 1));
  EXPECT_THAT(both({.segments = rows, .head_size = 24, .window = 33}, DType::kBf16), Pair(1, 1));
}

TEST_F(CudnnCalls, EachRunOfOneBucketIsACall) {
  open();
  EXPECT_THAT(both({.segments = packed_segments({{9, 4}, {7}, {200, 57, 3}, {256}}), .head_size = 8}), Pair(3, 3));
}

// A call counts 144 KiB for each head of each sequence, and may take half the workspace for those.
TEST_F(CudnnCalls, APromptsGradientIsSummedOverTheCallsThatASmallWorkspaceMakes) {
  const AttentionShape shape{
      .segments = packed_segments({{5}, {11, 3, 4, 5, 6, 2}, {6, 2, 7}, {4, 1}}), .head_size = 8, .heads = 3};
  open(1 << 21);
  EXPECT_EQ(calls(attention_backward(DType::kFp16, shape)), 6);  // Two sequences each.
  open(1 << 19);
  EXPECT_EQ(calls(attention_backward(DType::kFp16, shape)), 3 * 12);  // One head of one sequence.
  open(1 << 17);
  EXPECT_EQ(calls(attention_backward(DType::kFp16, shape)), 0);
  EXPECT_THAT(cudnn.value().refusal(), testing::HasSubstr("of workspace"));
}

TEST_F(CudnnCalls, OnlyWhatWasOnTrialRunsAfterwards) {
  open();
  const AttentionShape tried{.segments = packed_segments({{30, 8}}), .head_size = 8};
  calls(attention_forward(DType::kFp16, tried));
  cudnn.value().set_use(Use::kOn);
  EXPECT_THAT(both({.segments = packed_segments({{100}, {3, 90, 1}}), .head_size = 8}), Pair(1, 0));
  EXPECT_THAT(both({.segments = packed_segments({{4}, {257}}), .head_size = 8}), Pair(0, 0));
  cudnn.value().reset();
  cudnn.value().set_use(Use::kOn);
  EXPECT_THAT(both(tried), Pair(0, 0));
}

TEST_F(CudnnCalls, WhatItCannotExpressIsLeft) {
  open();
  const auto rows = packed_segments({{9, 4}});
  EXPECT_THAT(both({.segments = rows, .head_size = 8, .soft_cap = 5}), Pair(0, 0));
  EXPECT_THAT(both({.segments = rows, .head_size = 8, .heads = 3, .group_size = 2, .head_offset = 1}), Pair(0, 0));
  EXPECT_THAT(both({.segments = rows, .head_size = 12}), Pair(0, 0));
  EXPECT_THAT(both({.segments = rows, .head_size = 264}), Pair(0, 0));
  EXPECT_THAT(both({.segments = rows, .head_size = 8}, kFp32), Pair(0, 0));
  EXPECT_EQ(calls(attention_forward(DType::kFp16, {.segments = {{0, 4, 0, 9}}, .head_size = 8})), 0);
}

}  // namespace
}  // namespace preftune::cases
