// When the back end launches a graph, which only the emulator can count, and that it never launches a stale one.
#include "cuda/replay.h"

#include <gmock/gmock.h>

#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "backend/delta_operations.h"
#include "base/error.h"
#include "cuda/cuda_backend.h"
#include "emulator/counts.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"

namespace preftune::cuda {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Pair;

class GraphReplay : public testing::Test {
 protected:
  Tensor on_device(const Tensor& host) {
    Tensor tensor = host;
    tensor.data = gpu->allocate(host.bytes());
    memory.emplace_back(tensor.data, [this, bytes = host.bytes()](void* data) { gpu->release(data, bytes); });
    gpu->upload(tensor, host);
    return tensor;
  }
  Tensor floats(const std::vector<float>& values) { return on_device(view_of(values)); }

  std::vector<float> values_of(const Tensor& tensor) const {
    std::vector<float> values(tensor.size());
    gpu->download(view_of(values), tensor);
    return values;
  }

  // The single launches of a step, and its graphs.
  std::pair<int64_t, int64_t> step(const std::function<void()>& work) const {
    const emulator::Counts before = emulator::counts();
    gpu->set_graph_capture(true);
    work();
    gpu->set_graph_capture(false);
    const int64_t graphs = emulator::counts().graphs - before.graphs;
    return {emulator::counts().launches - before.launches - graphs, graphs};
  }

  void add(const Tensor& to, float amount, int times) const {
    for (int i = 0; i < times; ++i) gpu->run(op::Scale{to, one, amount, true});
  }

  std::unique_ptr<Backend> gpu = make_backend(0);
  std::vector<std::shared_ptr<void>> memory;
  Tensor one = floats({1});
  Tensor total = floats({0});
};

TEST_F(GraphReplay, AStepIsOneGraphFromItsSecondTime) {
  const auto work = [&] { add(total, 1, 5); };
  EXPECT_THAT(step(work), Pair(5, 0));
  EXPECT_THAT(step(work), Pair(0, 1));
  gpu->upload(one, view_of(std::vector<float>{10}));
  EXPECT_THAT(step(work), Pair(0, 1));
  EXPECT_THAT(values_of(total), ElementsAre(60));
}

TEST_F(GraphReplay, AChangedArgumentIsNotReplayed) {
  const Tensor other = floats({0, 0});
  for (int i = 0; i < 2; ++i) step([&] { add(total, 1, 3); });
  EXPECT_THAT(step([&] { add(total, 1, 2), add(total, 100, 1); }), Pair(3, 0));
  EXPECT_THAT(step([&] { add(total, 1, 2), add(other.slice_cols({1, 2}), 1, 1); }), Pair(3, 0));
  EXPECT_THAT(step([&] { add(total, 1, 4); }), Pair(4, 0));
  EXPECT_THAT(step([&] { add(total, 1, 3); }), Pair(0, 1));
  EXPECT_THAT(values_of(total), ElementsAre(117));
  EXPECT_THAT(values_of(other), ElementsAre(0, 1));
}

TEST_F(GraphReplay, TransfersCollectivesAndOtherOperationsKeepTheirPlaces) {
  const auto group = gpu->connect({0, 1, [](auto) {}, [](auto, double) {}});
  const Tensor gathered = floats({0});
  const Tensor squared = floats({0});
  for (const int64_t graphs : {0, 4, 4}) {
    const auto work = [&] {
      gpu->upload(total, view_of(std::vector<float>{1}));
      add(total, 1, 3);
      EXPECT_THAT(values_of(total), ElementsAre(4));
      add(total, 2, 3);
      group->all_gather(gathered, total);
      add(total, 3, 3);
      gpu->run(op::SumSquares{squared, total});
      add(total, 4, 3);
    };
    EXPECT_EQ(step(work).second, graphs);
    EXPECT_THAT(values_of(gathered), ElementsAre(10));
    EXPECT_THAT(values_of(squared), ElementsAre(19 * 19));
    EXPECT_THAT(values_of(total), ElementsAre(31));
  }
}

TEST_F(GraphReplay, AttentionIsReplayedWhileItsKeysGrow) {
  // With equal scores, the result is the mean of the values, which count the rows.
  constexpr int kKeys = 300;
  std::vector<float> counting(kKeys);
  for (int i = 0; i < kKeys; ++i) counting[i] = static_cast<float>(i);
  const Tensor v = floats(counting).reshaped(kKeys, 1);
  const Tensor q = floats({0});
  const Tensor log_sum_exp = floats({0});
  std::vector<int32_t> words(7);
  const Tensor device_segments = on_device(view_of(words));
  const auto attend_to = [&](int32_t keys) {
    return step([&] {
      std::vector<op::Segment> segments{{0, 1, 0, keys}};
      std::memcpy(words.data(), segments.data(), sizeof(op::Segment));
      gpu->upload(device_segments, view_of(words));
      gpu->run(op::AttentionForward{total, log_sum_exp, {q, v, v, segments, device_segments, 1}});
      segments[0].key_count = -1;  // The host's copy is free again.
      add(total, 1, 2);
    });
  };
  for (const int32_t keys : {1, 3, 129, 299}) {
    EXPECT_EQ(attend_to(keys).second, keys > 1);
    EXPECT_THAT(values_of(total), ElementsAre((keys - 1) / 2 + 2));
  }
  EXPECT_THROW(attend_to(kKeys + 1), Error);
}

TEST_F(GraphReplay, ADeltaNetIsReplayedWhileItsTextsGrowAndChangeRows) {
  constexpr int kSize = op::DeltaRule::kSizeStep;
  const Tensor in = floats(std::vector<float>(kSize, 1));
  const Tensor weight = floats(std::vector<float>(2 * kSize, 0.5F));
  const Tensor mixed = floats(std::vector<float>(kSize));
  const Tensor out = floats(std::vector<float>(kSize));
  const Tensor zero = floats({0});
  const Tensor device_segments = on_device(view_of(std::vector<int32_t>(7)));
  const Tensor cache_rows = on_device(view_of(std::vector<int32_t>{0}));
  // Two texts take turns. Returns each step's output, and the number of graphs that were launched.
  const auto decode = [&](bool recurring) {
    const Tensor inputs = floats(std::vector<float>(2 * kSize, 7)).reshaped(2, kSize);
    const Tensor states = floats(std::vector<float>(2 * kSize * kSize, 7)).reshaped(2, kSize * kSize);
    std::vector<float> outputs;
    int64_t graphs = 0;
    for (int32_t i = 0; i < 6; ++i) {
      const auto work = [&] {
        std::vector<op::Segment> segments{{0, 1, 0, 1 + i / 2}};
        gpu->upload(device_segments, op::fields_of(segments));
        gpu->upload(cache_rows, view_of(std::vector{i % 2}));
        const op::Sequences sequences{segments, device_segments, cache_rows};
        gpu->run(op::ConvolutionForward{mixed, inputs, {in, weight, 2, sequences}});
        gpu->run(op::DeltaRuleForward{
            out, states, {}, {mixed, mixed, mixed, zero, zero, zero, zero, kSize, kSize, sequences}});
        segments[0].query_count = -1;  // The host's copy is free again.
        add(total, 1, 1);
      };
      if (recurring) {
        graphs += step(work).second;
      } else {
        work();
      }
      outputs.push_back(values_of(out)[0]);
    }
    return std::pair{outputs, graphs};
  };
  const std::vector<float> expected = decode(false).first;
  EXPECT_EQ(expected[0], expected[1]);
  EXPECT_LT(expected[2], expected[4]);
  EXPECT_THAT(decode(true), Pair(expected, 5));
}

TEST_F(GraphReplay, ALongStepIsSeveralGraphs) {
  const auto work = [&] { add(total, 1, 2 * Replay::kLongestList + 1); };
  step(work);
  EXPECT_THAT(step(work), Pair(1, 2));
  EXPECT_THAT(values_of(total), ElementsAre(4 * Replay::kLongestList + 2));
}

TEST_F(GraphReplay, GraphsAreForgottenWhenThereAreTooManyOrMemoryIsFreed) {
  const auto work = [&] { add(total, 1, 3); };
  step(work);
  step([&] {
    for (size_t i = 0; i < Replay::kMostOperations; ++i) gpu->run(op::Scale{.scale = static_cast<float>(i)});
  });
  EXPECT_THAT(step(work), Pair(3, 0));
  EXPECT_THAT(step(work), Pair(0, 1));
  floats({0});
  memory.pop_back();
  EXPECT_THAT(step(work), Pair(3, 0));
  EXPECT_THAT(values_of(total), Each(12));
}

TEST_F(GraphReplay, WithoutMemoryForAGraphAStepRunsByItself) {
  const auto work = [&] { add(total, 1, 3); };
  const auto bytes = static_cast<int64_t>(emulator::free_device_bytes());
  void* rest = gpu->allocate(bytes);
  for (int i = 0; i < 3; ++i) EXPECT_THAT(step(work), Pair(3, 0));
  gpu->release(rest, bytes);
  step(work);
  EXPECT_THAT(step(work), Pair(0, 1));
  EXPECT_THAT(values_of(total), ElementsAre(15));
}

// The emulator refuses a call that may block while a collective is unfinished.
class BehindACollective : public GraphReplay {
 protected:
  // Whether `work` waited for a collective that was started before it.
  bool waits(const std::function<void()>& work) {
    group->start_all_reduce(summed);
    work();
    const bool waited = emulator::check_blocking_call() == cudaSuccess;
    gpu->synchronize();
    return waited;
  }

  std::unique_ptr<Group> group = gpu->connect({0, 1, [](auto) {}, [](auto, double) {}});
  Tensor summed = floats({1});
};

TEST_F(BehindACollective, AnAllocationWaits) {
  EXPECT_TRUE(waits([&] { floats({0}); }));
  EXPECT_TRUE(
      waits([&] { memory.emplace_back(gpu->allocate_pinned(4), [&](void* p) { gpu->release_pinned(p, 4); }); }));
}

TEST_F(BehindACollective, OnlyAKernelsFirstLaunchWaits) {
  const auto work = [&] { gpu->run(op::RowDots{total, one, one}); };
  EXPECT_TRUE(waits(work));
  EXPECT_FALSE(waits(work));
}

TEST_F(BehindACollective, ANewKindOfProductWaitsButANewNumberOfTokensDoesNot) {
  const Tensor in = floats({1, 2, 3, 4, 5, 6}).reshaped(3, 2);
  const Tensor weight = floats({1, 0, 1, 1}).reshaped(2, 2);
  const Tensor out = floats({0, 0, 0, 0, 0, 0});
  const auto multiply = [&](int64_t tokens, bool transposed) {
    const Range rows{0, tokens};
    gpu->run(op::Matmul{out.reshaped(3, 2).slice_rows(rows), in.slice_rows(rows), weight, false, transposed});
  };
  EXPECT_TRUE(waits([&] { multiply(2, true); }));
  EXPECT_FALSE(waits([&] { multiply(3, true); }));
  EXPECT_TRUE(waits([&] { multiply(2, false); }));
  EXPECT_THAT(values_of(out), ElementsAre(3, 2, 7, 4, 5, 11));
}

TEST_F(BehindACollective, MakingAGraphWaitsButLaunchingItDoesNot) {
  const auto work = [&] { step([&] { add(total, 1, 3); }); };
  work();
  EXPECT_TRUE(waits(work));
  EXPECT_FALSE(waits(work));
}

TEST(Signature, SeesEachFieldOfANestedOperationButNoPadding) {
  const auto bytes_of = [](const op::QuantisedMatmul& op) {
    Signature signature;
    signature.add(op);
    return signature.bytes();
  };
  op::QuantisedMatmul changed;
  changed.weight.scale_table.stride = 1;
  EXPECT_NE(bytes_of(changed), bytes_of({}));
  // Six tensors, two indices and the format.
  EXPECT_EQ(bytes_of({}).size(),
            6 * (5 * sizeof(int64_t) + sizeof(DType)) + 2 * sizeof(int64_t) + sizeof(WeightFormat));
}

}  // namespace
}  // namespace preftune::cuda
