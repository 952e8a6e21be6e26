#include <gmock/gmock.h>

#include "cpu/cpu_backend.h"
#include "nn/attention.h"
#include "nn/head.h"
#include "params/random_weights.h"

namespace preftune::nn {
namespace {

TEST(HeadShare, EveryQueryHeadFindsItsKeyValueHeadAndEachOfThoseHasOneOwner) {
  for (const auto& [heads, kv_heads] : {std::pair{6, 3}, {9, 3}, {4, 1}, {2, 2}}) {
    for (int ranks = 1; ranks <= 10; ++ranks) {
      const int group = heads / kv_heads;
      int64_t next_owned = 0;
      int64_t held = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const HeadShare share({.heads = heads, .kv_heads = kv_heads}, ranks, rank);
        for (const int members : {1, 2, 5}) {
          int64_t next_query = 0;
          for (int member = 0; member < members; ++member) {
            const AttendedHeads some({.heads = heads, .kv_heads = kv_heads}, share, members, member);
            for (int64_t i = 0; i < some.query.size(); ++i, ++next_query) {
              const int64_t key_value = some.key_value.begin + (i + some.offset) / group;
              EXPECT_EQ(some.query.begin + i, next_query);
              EXPECT_TRUE(some.key_value.contains(key_value));
              EXPECT_EQ(share.key_value.held.begin + key_value, (share.query.begin + next_query) / group);
            }
          }
          EXPECT_EQ(next_query, share.query.size());
        }
        EXPECT_EQ(share.key_value.held.begin + share.key_value.borrowed, next_owned);
        next_owned = share.key_value.held.end;
        held += share.key_value.held.size();
      }
      EXPECT_EQ(next_owned, kv_heads);
      EXPECT_EQ(HeadShare({.heads = heads, .kv_heads = kv_heads}, ranks, 0).key_value.overlapping, held > kv_heads);
    }
  }
}

// The log-probabilities, the hidden states' gradient and the head's, end to end.
std::vector<float> run_head(const parallel::World& world, int64_t chunk) {
  constexpr int64_t kTokens = 9;
  constexpr int64_t kHidden = 12;
  Device device(make_cpu_backend(1), DType::kFp32);
  const parallel::Mesh mesh(world, {}, device, parallel::Collectives::kMpi);
  params::Parameters parameters(device, mesh, {});
  parameters.begin_group();
  const PeftConfig tuning{.training = true};
  const LayerContext context{device, mesh.tensor, parameters, tuning};
  const VocabularyTable table(context, "head", 37, kHidden);
  const Head head(context, table, "head", {});
  params::RandomWeights random(1, 0.5F);
  parameters.allocate();
  parameters.load_trained(random);
  const Buffer hidden = device.activations(kTokens, kHidden);
  random.read({"hidden", {kTokens, kHidden}}, {{0, kTokens}, {0, kHidden}}, hidden);

  const data::Targets targets{{0, 1, 1, 3, 4, 5, 7, 8}, {36, 0, 5, 5, 20, 1, 2, 30}};
  Readback readback(device);
  Head::Saved saved = head.forward(hidden, targets, chunk, readback);
  std::vector<float> results = saved.logprobs;
  const Buffer gradient = device.zeros(DType::kFp32, kTokens, kHidden);
  head.backward(std::move(saved), targets, std::vector<float>{1, -2, 3, 1, 0, 2, -1, 4}, gradient);
  for (const Tensor& tensor : {Tensor(gradient), table.weight.gradient}) {
    std::ranges::copy(device.download(tensor), std::back_inserter(results));
  }
  return results;
}

TEST(Head, TheChunkSizeDoesNotChangeResults) {
  const int status = parallel::World::run([](const parallel::World& world) {
    for (const int64_t chunk : {1, 3, 4}) {
      EXPECT_THAT(run_head(world, chunk), testing::Pointwise(testing::FloatNear(1e-5F), run_head(world, 100)));
    }
  });
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace preftune::nn
