// What the back end asks of the GPU, by the emulator's counts.
#include "emulator/counts.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "cases/builders.h"
#include "cuda/cuda_backend.h"

namespace preftune::cases {
namespace {

using emulator::Counts;

constexpr int64_t kTermsInInstruction = int64_t{16} * 8 * 16;

Product weight_gradient(int64_t tokens) { return {16, 24, tokens, true, false, true, true}; }
Case case_of(Product product) { return {"", DType::kFp16, Layout::kDense, matmul(DType::kFp16, product)}; }

class GpuCounts : public testing::Test {
 protected:
  // What the operation itself adds to the counts.
  Counts count(const Prepare& prepare) const {
    Operands operands(*gpu, Layout::kDense);
    const Operation operation = prepare(operands);
    gpu->synchronize();
    emulator::counts() = {};
    run(*gpu, operation);
    gpu->synchronize();
    return emulator::counts();
  }

  int64_t queries(Product product) const { return count(case_of(product).prepare).heuristic_queries; }
  std::unique_ptr<Group> lone_group() const {
    return gpu->connect({0, 1, [](auto) {}, [](auto, double) {}});
  }

  std::unique_ptr<Backend> gpu = cuda::make_backend(0);
};

TEST_F(GpuCounts, AProductsAlgorithmsAreChosenOnceForAllTokenCounts) {
  EXPECT_GT(queries({40, 16, 24, false, true}), 0);
  EXPECT_GT(queries(weight_gradient(40)), 0);
  for (const int64_t tokens : {1, 7, 41, 1000, 5000}) {
    EXPECT_EQ(queries({tokens, 16, 24, false, true}), 0) << tokens;
    EXPECT_EQ(queries(weight_gradient(tokens)), 0) << tokens;
  }
}

// The emulator's algorithm for this bucket takes multiples of 4. Its check finds the odd size, and lets the other pass.
TEST_F(GpuCounts, ASizeThatItsRungsAlgorithmRefusesGetsItsOwn) {
  queries(weight_gradient(4100));
  for (const int64_t tokens : {4099, 4098}) {
    EXPECT_EQ(queries(weight_gradient(tokens)), 1) << tokens;
    EXPECT_EQ(queries(weight_gradient(tokens)), 0) << tokens;
    const Case c = case_of(weight_gradient(tokens));
    EXPECT_EQ(compare(run_case(c, *gpu), run_plain(c)), "") << tokens;
  }
}

// The emulator's algorithm for a long sum rounds by the size that it was chosen for.
TEST_F(GpuCounts, AProductsBitsDoNotDependOnTheSizesThatCameBefore) {
  queries(weight_gradient(6000));
  const Case c = case_of(weight_gradient(4100));
  EXPECT_TRUE(run_case(c, *gpu) == run_case(c, *cuda::make_backend(0)));
}

// The emulator refuses to load a kernel behind a collective. 4099 is offered its bucket's algorithm, but does not run
// it.
TEST_F(GpuCounts, OnlyAnAlgorithmsFirstRunWaitsForCollectives) {
  const auto group = lone_group();
  queries(weight_gradient(4099));
  for (const auto& [tokens, waits] : {std::pair{4100, 1}, {4104, 0}}) {
    Operands operands(*gpu, Layout::kDense);
    const Operation product = case_of(weight_gradient(tokens)).prepare(operands);
    const Tensor summed = operands.input("summed", {kFp32, 1, 8});
    gpu->synchronize();
    group->start_all_reduce(summed);
    const int64_t before = emulator::counts().waits;
    run(*gpu, product);
    EXPECT_EQ(emulator::counts().waits - before, waits) << tokens;
    gpu->synchronize();
  }
}

TEST_F(GpuCounts, WorkRunsBesideACollectiveUntilThatIsFinished) {
  const auto group = lone_group();
  Operands operands(*gpu, Layout::kDense);
  const Tensor summed = operands.input("summed", {kFp32, 1, 8});
  const op::Zero work{operands.output("other", {kFp32, 1, 8})};
  const int64_t before = emulator::counts().launches_beside_collectives;
  group->start_all_reduce(summed);
  gpu->run(work);
  EXPECT_EQ(emulator::counts().launches_beside_collectives, before + 1);
  group->finish_all();
  gpu->run(work);
  EXPECT_EQ(emulator::counts().launches_beside_collectives, before + 1);
}

TEST_F(GpuCounts, BackwardProductsLeaveRoomWhileABackgroundCollectiveMayRun) {
  const int64_t capped = emulator::counts().capped_communicators;
  const auto in_front = lone_group();
  const auto behind = gpu->connect({0, 1, [](auto) {}, [](auto, double) {}, true});
  EXPECT_EQ(emulator::counts().capped_communicators, capped + 1);
  Operands operands(*gpu, Layout::kDense);
  const Tensor summed = operands.input("summed", {kFp32, 1, 8});
  const auto leave_room = [&] {
    return std::pair{count(case_of({8, 16, 24, false, true}).prepare).products_beside_nccl,
                     count(case_of(weight_gradient(8)).prepare).products_beside_nccl};
  };
  using Both = std::pair<int64_t, int64_t>;
  in_front->start_all_reduce(summed);
  EXPECT_EQ(leave_room(), Both(0, 0));
  behind->start_all_reduce(summed);
  EXPECT_EQ(leave_room(), Both(0, 1));
  behind->finish_all();
  EXPECT_EQ(leave_room(), Both(0, 0));
  gpu->expect_gathered_weights();
  EXPECT_EQ(leave_room(), Both(1, 1));
}

// A tile of 16 query heads meets 64 keys of 64 columns in 2 x 32 instructions.
TEST_F(GpuCounts, ADecodeStepGoesOverASharedPromptOnceForSixteenSamples) {
  const auto tiles = [&](int32_t prompts, int32_t samples) {
    const AttentionShape step{.segments = decode_segments(prompts, samples, 256, 1), .heads = 4, .group_size = 4};
    return count(attention_forward(DType::kFp16, step)).mma_instructions / 64 - int64_t{prompts} * samples;
  };
  EXPECT_EQ(tiles(16, 1), 16 * 4);
  EXPECT_EQ(tiles(1, 16), 4 * 4);  // Four warps share each tile of keys.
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

double ratio(int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

// The forward pass has two products, and the backward pass seven. Each case prints its figures.
TEST_F(GpuCounts, AttentionSkipsWhatTheMaskHidesAndLoadsWhileItMultiplies) {
  struct Mask {
    const char* name;
    std::vector<std::vector<int32_t>> rows;
    int window;
    // As shares of all pairs of tokens: those that see each other, and those in the tiles that hold one of them.
    double visible;
    double most;
  };
  for (const Mask& mask : {Mask{"one row", {{512}}, 0, 0.50, 0.57},
                           {"a window", {{512}}, 64, 0.11, 0.25},
                           {"four rows", {{128}, {128}, {128}, {128}}, 0, 0.12, 0.19},
                           {"three answers", {{128, 128, 128, 128}}, 0, 0.31, 0.38}}) {
    const AttentionShape shape{.segments = packed_segments(mask.rows), .heads = 1, .window = mask.window};
    for (const auto& [prepare, products] :
         {std::pair{attention_forward(DType::kFp16, shape), 2}, {attention_backward(DType::kFp16, shape), 7}}) {
      const Counts counts = count(prepare);
      const double computed = ratio(counts.mma_instructions * kTermsInInstruction, int64_t{products} * 512 * 512 * 64);
      const double overlapped = ratio(counts.mma_beside_copies, counts.mma_instructions);
      fmt::print("{}, {} products: {:.1f}% of the pairs, {:.0f}% of them beside a load\n", mask.name, products,
                 100 * computed, 100 * overlapped);
      EXPECT_GE(computed, mask.visible);
      EXPECT_LE(computed, mask.most);
      EXPECT_GT(overlapped, 0.5);  // A walk's last step has nothing left to load.
    }
  }
}

TEST_F(GpuCounts, AllExpertsShareALaunchAndIdleOnesCostNothing) {
  const Prepare three_experts = [](Operands& operands) {
    return op::GroupedMatmul{operands.output("out", {DType::kFp16, 192, 128}),
                             operands.input("in", {DType::kFp16, 192, 64}),
                             {operands.input("weight", {DType::kFp16, 128, 64})},
                             {operands.integers("offsets", std::vector{0, 128, 128, 192}), {0, 3}},
                             true};
  };
  const Counts counts = count(three_experts);
  EXPECT_EQ(counts.launches, 1);
  EXPECT_EQ(counts.mma_instructions * kTermsInInstruction, 192 * 128 * 64);
  EXPECT_EQ(2 * counts.mma_beside_copies, counts.mma_instructions);  // The first of two stages.
}

}  // namespace
}  // namespace preftune::cases
