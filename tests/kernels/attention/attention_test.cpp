// What the common table of cases cannot know: where the GPU's attention kernels change their tiles or their path.
#include <gmock/gmock.h>

#include <memory>
#include <string>
#include <vector>

#include "base/random.h"
#include "cases/builders.h"
#include "cases/cases.h"
#include "cuda/attention_tiles.h"
#include "cuda/loaded_module.h"
#include "support/errors.h"

namespace preftune::cases {
namespace {

class AttentionKernels : public testing::TestWithParam<DType> {
 protected:
  void SetUp() override {
    if (GetParam() == DType::kBf16 && !gpu->info().runs_bf16) GTEST_SKIP() << "this GPU has no bf16";
  }

  Result run_on_gpu(const Prepare& prepare, Layout layout) { return run_case({"", GetParam(), layout, prepare}, *gpu); }

  std::string difference(const Prepare& prepare, Layout layout = Layout::kPadded) {
    return compare(run_on_gpu(prepare, layout), run_plain({"", GetParam(), layout, prepare}));
  }

  // A backward case holds the forward pass's results too.
  std::string difference(const AttentionShape& shape) { return difference(attention_backward(GetParam(), shape)); }

  std::unique_ptr<Backend> gpu = module_under_test().open(0);
};

TEST_P(AttentionKernels, EveryTileShapeIsRightOverSeveralTiles) {
  for (const int head_size : {64, 72, 96, 128, 136, 264}) {
    const AttentionShape shape{
        .segments = packed_segments({{135, 70}}), .head_size = head_size, .heads = 1, .window = 170};
    EXPECT_EQ(difference(shape), "") << head_size;
  }
}

TEST_P(AttentionKernels, EveryTileShapeIsRightWhenFull) {
  for (const int head_size : {80, 256, 512}) {
    const AttentionShape shape{
        .segments = packed_segments({{40, 30}}), .head_size = head_size, .group_size = 2, .soft_cap = 3};
    EXPECT_EQ(difference(shape), "") << head_size;
  }
}

// At these widths, an edge of the window meets the corner of a warp's products.
TEST_P(AttentionKernels, AWindowMayEndOnEitherSideOfATilesEdge) {
  for (const int window : {17, 18, 33, 34, 63, 64, 65, 66, 79, 95}) {
    const AttentionShape shape{.segments = packed_segments({{128, 34}}), .head_size = 8, .heads = 1, .window = window};
    EXPECT_EQ(difference(shape), "") << window;
  }
}

TEST_P(AttentionKernels, RandomBatchesAreRight) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    auto next = [random = RandomStream(seed), index = uint64_t{0}](int low, int high) mutable {
      return low + static_cast<int>(random.bits(index++) % (high - low + 1));
    };
    std::vector<std::vector<int32_t>> rows(next(1, 2));
    for (std::vector<int32_t>& lengths : rows) {
      lengths.resize(next(1, 3));
      for (int32_t& length : lengths) length = next(4, 70);
    }
    AttentionShape shape{
        .segments = packed_segments(rows), .head_size = 8 * next(1, 14), .heads = next(1, 3), .group_size = next(1, 3)};
    shape.head_offset = next(0, shape.group_size - 1);
    if (next(0, 1) == 1) shape.window = next(3, 90);
    if (next(0, 2) == 0) shape.soft_cap = 4;
    EXPECT_EQ(difference(shape), "") << "seed " << seed;
  }
}

TEST_P(AttentionKernels, MoreSegmentsThanOneLaunchTakesAreAllComputed) {
  const std::vector<std::vector<int32_t>> rows(cuda::TileTable::kCapacity / 3 + 1, {4, 2, 3});
  EXPECT_EQ(difference({.segments = packed_segments(rows), .head_size = 8, .heads = 1}), "");
}

TEST_P(AttentionKernels, AnOddHeadSizeAndANegativeScaleAreHonoured) {
  EXPECT_EQ(difference({.segments = packed_segments({{40, 9}}), .head_size = 13}), "");
  EXPECT_EQ(difference({.segments = packed_segments({{40, 9}}), .head_size = 16, .sharpness = -1}), "");
}

TEST_P(AttentionKernels, ScoresBeyondTheRangeOfExpDoNotOverflow) {
  const AttentionShape shape{.segments = packed_segments({{150}}), .head_size = 8, .window = 70, .sharpness = 40};
  // In fp32 the rounding of such a score is itself more than the comparison allows, so only log_sum_exp is compared.
  const Prepare prepare = attention_forward(GetParam(), shape);
  Result expected = run_plain({"", GetParam(), Layout::kDense, prepare});
  for (Output& output : expected) {
    if (output.name == "out" && GetParam() == DType::kFp32) output.accuracy = Accuracy::kScratch;
  }
  EXPECT_EQ(compare(run_on_gpu(prepare, Layout::kDense), expected), "");
}

TEST_P(AttentionKernels, KeysThatNoHeadUsesGetZeroGradients) {
  const DType dtype = GetParam();
  const Prepare first_head_only = [dtype](Operands& operands) {
    const AttentionShape shape{.segments = packed_segments({{20, 5}}), .head_size = 16};
    const auto forward = std::get<op::AttentionForward>(attention_forward(dtype, shape)(operands));
    operands.backend().run(forward);
    op::AttentionBackward backward{operands.output("q_gradient", {dtype, 25, 16}, Accuracy::kRoundedTerms),
                                   operands.output("k_gradient", {dtype, 25, 32}, Accuracy::kRoundedTerms),
                                   operands.output("v_gradient", {dtype, 25, 32}, Accuracy::kRoundedTerms),
                                   operands.output("scratch", {DType::kFp32, 1, 25}, Accuracy::kScratch),
                                   operands.input("out_gradient", {dtype, 25, 16}),
                                   forward.out.slice_cols({0, 16}),
                                   forward.log_sum_exp.slice_rows({0, 1}),
                                   forward.attention};
    backward.attention.q = forward.attention.q.slice_cols({0, 16});
    return backward;
  };
  EXPECT_EQ(difference(first_head_only), "");
}

// Only tensor cores round the weights, so the bits tell which kernel ran.
TEST_P(AttentionKernels, OnlyAlignedSixteenBitRowsGoToTensorCores) {
  const Prepare prepare = attention_forward(GetParam(), {.segments = packed_segments({{30}})});
  EXPECT_EQ(run_on_gpu(prepare, Layout::kDense) == run_on_gpu(prepare, Layout::kMisaligned),
            GetParam() == DType::kFp32);
}

TEST_P(AttentionKernels, ALargerHeadThan512IsRefused) {
  EXPECT_THAT([&] { difference({.segments = packed_segments({{3}}), .head_size = 520}); }, RefusesWith("520", "512"));
}

TEST_P(AttentionKernels, ASegmentOutsideItsTensorsIsRefused) {
  const Prepare prepare = attention_forward(GetParam(), {.segments = {{1, 4, 0, 4}}});
  EXPECT_THAT([&] { run_on_gpu(prepare, Layout::kDense); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("within its tensors")));
}

INSTANTIATE_TEST_SUITE_P(Types, AttentionKernels, testing::Values(DType::kFp32, DType::kBf16, DType::kFp16),
                         [](const auto& instance) { return std::string(name_of(instance.param)); });

}  // namespace
}  // namespace preftune::cases
