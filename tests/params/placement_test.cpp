#include "params/placement.h"

#include <gmock/gmock.h>

#include <cmath>

#include "params/random_weights.h"
#include "params/staging.h"

namespace preftune::params {
namespace {

TEST(Placement, ABorrowedHeadIsHeldButNotOwned) {
  const Placement placement = split_outputs({"k", {12, 5}}, {.held = {4, 12}, .borrowed = 4, .overlapping = true});
  ASSERT_EQ(placement.slices.size(), 2U);
  EXPECT_EQ(placement.slices[0].global, (Box{{4, 8}, {0, 5}}));
  EXPECT_FALSE(placement.slices[0].owned);
  EXPECT_EQ(placement.slices[1].local, (Box{{4, 8}, {0, 5}}));
  EXPECT_TRUE(placement.slices[1].owned);
  EXPECT_TRUE(placement.slices[1].partial_gradient);
  EXPECT_EQ(placement.tensors().size(), 1U);
}

TEST(Placement, MatricesFuseByRowsAndBiasesByElements) {
  const Placement matrices = fuse({split_outputs({"a", {8, 3}}, {{2, 4}}), split_outputs({"b", {8, 3}}, {{5, 8}})});
  EXPECT_EQ(matrices.rows, 5);
  EXPECT_EQ(matrices.slices[1].local, (Box{{2, 5}, {0, 3}}));
  const Placement biases = fuse({split_outputs({"a", {8}}, {{2, 4}}), split_outputs({"b", {8}}, {{5, 8}})});
  EXPECT_EQ(biases.rows, 1);
  EXPECT_EQ(biases.slices[1].global, (Box{{0, 1}, {5, 8}}));
  EXPECT_EQ(biases.slices[1].local, (Box{{0, 1}, {2, 5}}));
}

TEST(Placement, AStackListsEveryExpertAndHoldsOnlyItsOwn) {
  const auto expert = [](const std::string& name) {
    return fuse({split_outputs({name + "gate", {4, 3}}, {{0, 4}}), split_outputs({name + "up", {4, 3}}, {{0, 4}})});
  };
  const Placement placement = stack({expert("0."), expert("1."), expert("2."), expert("3.")}, {1, 3});
  EXPECT_EQ(placement.rows, 16);
  EXPECT_EQ(placement.tensors().size(), 8U);
  const std::vector<Slice> held = slices_within(placement, {0, 48});
  ASSERT_EQ(held.size(), 4U);
  EXPECT_EQ(held.front().tensor.name, "1.gate");
  EXPECT_EQ(held.back().tensor.name, "2.up");
  EXPECT_EQ(held.back().global, (Box{{0, 4}, {0, 3}}));
  EXPECT_EQ(elements_of(placement, held.back()), (Range{36, 48}));
}

TEST(Staging, RunsCoverTheRowsInBoundedPieces) {
  EXPECT_THAT(staging_runs({1, 6}, 1 << 21), testing::ElementsAre(Range{1, 3}, Range{3, 5}, Range{5, 6}));
  EXPECT_THAT(staging_runs({0, 2}, 1 << 30), testing::ElementsAre(Range{0, 1}, Range{1, 2}));
  EXPECT_THAT(staging_runs({3, 3}, 0), testing::ElementsAre(Range{3, 3}));
}

TEST(RandomWeights, HaveTheMomentsOfANormalDistribution) {
  std::vector<float> values(200000);
  RandomWeights(1, 0.5F).read({"w.weight", {1, 200000}}, {{0, 1}, {0, 200000}}, view_of(values));
  const auto moment = [&](int power) {
    double sum = 0;
    for (const float value : values) sum += std::pow(value / 0.5, power);
    return sum / static_cast<double>(values.size());
  };
  EXPECT_NEAR(moment(1), 0, 0.01);
  EXPECT_NEAR(moment(2), 1, 0.015);
  EXPECT_NEAR(moment(4), 3, 0.1);
}

TEST(RandomWeights, ASliceIsPartOfTheWhole) {
  RandomWeights weights(3, 0.5F);
  const TensorInfo tensor{"w.weight", {4, 6}};
  std::vector<float> whole(24);
  std::vector<float> part(2);
  weights.read(tensor, {{0, 4}, {0, 6}}, view_of(whole).reshaped(4, 6));
  weights.read(tensor, {{2, 4}, {5, 6}}, view_of(part).reshaped(2, 1));
  EXPECT_THAT(part, testing::ElementsAre(whole[17], whole[23]));
  EXPECT_NE(part[0], part[1]);
}

TEST(Placement, AnyCutOfTheElementsGivesEachValueOnceInItsPlace) {
  const TensorInfo first{"first", {6, 5}};
  const TensorInfo second{"second", {9, 5}};
  const Placement placement = fuse({split_outputs(first, {{2, 5}}), split_outputs(second, {{7, 9}})});
  for (int64_t cut = 0; cut <= 25; ++cut) {
    std::vector<int64_t> global_index(25, -1);
    for (const Range elements : {Range{-3, cut}, Range{cut, 40}}) {
      for (const Slice& slice : slices_within(placement, elements)) {
        for (int64_t i = 0; i < slice.local.size(); ++i) {
          const auto index_in = [&](const Box& box) {
            return (box.rows.begin + i / box.cols.size()) * 5 + box.cols.begin + i % box.cols.size();
          };
          ASSERT_TRUE(elements.contains(index_in(slice.local)));
          ASSERT_EQ(std::exchange(global_index[index_in(slice.local)], index_in(slice.global)), -1);
        }
      }
    }
    for (int64_t i = 0; i < 25; ++i) EXPECT_EQ(global_index[i], i < 15 ? 10 + i : 20 + i);
  }
}

}  // namespace
}  // namespace preftune::params
