// What the back end asks of the GPU, by the emulator's counts.
#include "emulator/counts.h"

#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "cases/builders.h"
#include "cuda/cuda_backend.h"

namespace preftune::cases {
namespace {

using emulator::Counts;

class GpuCounts : public testing::Test {
 protected:
  // How far the operation itself moves one count.
  int64_t count(int64_t Counts::* which, const Prepare& prepare) const {
    Operands operands(*gpu, Layout::kDense);
    const Operation operation = prepare(operands);
    gpu->synchronize();
    const int64_t before = emulator::counts().*which;
    run(*gpu, operation);
    gpu->synchronize();
    return emulator::counts().*which - before;
  }

  int64_t queries(Product product) const { return count(&Counts::heuristic_queries, matmul(DType::kFp16, product)); }

  std::unique_ptr<Backend> gpu = cuda::make_backend(0);
};

TEST_F(GpuCounts, AProductsAlgorithmsAreChosenOnceForAllTokenCounts) {
  EXPECT_GT(queries({40, 16, 24, false, true}), 0);
  EXPECT_GT(queries({16, 24, 40, true, false, true, true}), 0);
  for (const int64_t tokens : {1, 7, 41, 1000, 5000}) {
    EXPECT_EQ(queries({tokens, 16, 24, false, true}), 0) << tokens;
    EXPECT_EQ(queries({16, 24, tokens, true, false, true, true}), 0) << tokens;
  }
}

// The emulator's algorithms for long sums take only even ones.
TEST_F(GpuCounts, ASizeThatItsRungsAlgorithmRefusesGetsItsOwn) {
  queries({8, 8, 4100, true, false, true, true});
  const Product odd{8, 8, 4099, true, false, true, true};
  EXPECT_EQ(queries(odd), 1);
  EXPECT_EQ(queries(odd), 0);
  const Case c{"", DType::kFp16, Layout::kDense, matmul(DType::kFp16, odd)};
  EXPECT_EQ(compare(run_case(c, *gpu), run_plain(c)), "");
}

TEST_F(GpuCounts, UploadsNeverLetTheGpuRunDryAndADownloadDoesOnce) {
  Operands operands(*gpu, Layout::kDense);
  std::vector<float> values(300);
  const Tensor tensor = operands.output("values", {kFp32, 1, std::ssize(values)});
  const Counts before = emulator::counts();
  for (int i = 0; i < 400; ++i) gpu->upload(tensor, view_of(values));
  EXPECT_EQ(emulator::counts().waits, before.waits);
  EXPECT_GT(emulator::counts().pauses, before.pauses);
  EXPECT_EQ(emulator::counts().uploaded_bytes - before.uploaded_bytes, 400 * tensor.bytes());
  gpu->download(view_of(values), tensor);
  EXPECT_EQ(emulator::counts().waits, before.waits + 1);
  EXPECT_EQ(emulator::counts().downloaded_bytes - before.downloaded_bytes, tensor.bytes());
}

// An instruction has 16 * 8 * 16 terms. The forward pass has two products, and the backward pass seven.
TEST_F(GpuCounts, AttentionSkipsWhatTheMaskHides) {
  struct Mask {
    std::vector<std::vector<int32_t>> rows;
    int window;
    double share;  // Of all pairs of tokens, with the tiles that the mask cuts.
  };
  constexpr double kInstructionsWithoutMask = 512.0 * 512 * 64 / (16 * 8 * 16);
  // In truth a query sees 50%, 12%, 13% and 31%.
  for (const Mask& mask : {Mask{{{512}}, 0, 0.57},
                           {{{512}}, 64, 0.25},
                           {{{128}, {128}, {128}, {128}}, 0, 0.19},
                           {{{128, 128, 128, 128}}, 0, 0.38}}) {
    const AttentionShape shape{.segments = packed_segments(mask.rows), .heads = 1, .window = mask.window};
    for (const auto& [prepare, products] :
         {std::pair{attention_forward(DType::kFp16, shape), 2}, {attention_backward(DType::kFp16, shape), 7}}) {
      const double share =
          static_cast<double>(count(&Counts::mma_instructions, prepare)) / products / kInstructionsWithoutMask;
      EXPECT_GT(share, 0.12);
      EXPECT_LE(share, mask.share) << products;
    }
  }
}

TEST_F(GpuCounts, AllExpertsShareALaunchAndIdleOnesCostNothing) {
  const Prepare three_experts = [](Operands& operands) {
    const std::vector<Tensor> weights(3, operands.input("weight", {DType::kFp16, 128, 64}));
    return op::GroupedMatmul{operands.output("out", {DType::kFp16, 192, 128}),
                             operands.input("in", {DType::kFp16, 192, 64}),
                             operands.keep(weights),
                             {operands.integers("offsets", std::vector{0, 128, 128, 192})},
                             true};
  };
  EXPECT_EQ(count(&Counts::launches, three_experts), 1);
  EXPECT_EQ(count(&Counts::mma_instructions, three_experts), 192 * 128 * 64 / (16 * 8 * 16));
}

}  // namespace
}  // namespace preftune::cases
