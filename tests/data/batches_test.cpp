#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "data/order.h"
#include "data/packing.h"
#include "support/examples.h"

namespace preftune::data {
namespace {

using testing::ElementsAre;

std::vector<Example> rows_of(int count) {
  std::vector<Example> rows;
  rows.reserve(count);
  for (int i = 0; i < count; ++i)
    rows.push_back(example_of(Tokens(1 + i * 7 % 13), {Tokens(1 + i * 5 % 31), Tokens(2)}, i));
  return rows;
}

std::vector<int64_t> epoch_of(RowOrder& order, int64_t epoch) {
  std::vector<int64_t> lines;
  for (int64_t step = 1; step <= order.steps_per_epoch(); ++step) {
    for (const int64_t index : order.batch(epoch * order.steps_per_epoch() + step)) lines.push_back(index);
  }
  return lines;
}

TEST(RowOrder, EachEpochIsANewPermutationThatDependsOnTheSeedAlone) {
  std::vector<int64_t> in_file(33);
  std::iota(in_file.begin(), in_file.end(), 0);
  RowOrder plain(33, 8, std::nullopt);
  RowOrder shuffled(33, 8, 1);
  RowOrder other_batch_size(33, 5, 1);
  RowOrder other_seed(33, 8, 2);
  EXPECT_EQ(epoch_of(plain, 1), in_file);
  EXPECT_EQ(plain.batch(5).size(), 1U);
  EXPECT_THAT(epoch_of(shuffled, 0), testing::UnorderedElementsAreArray(in_file));
  EXPECT_NE(epoch_of(shuffled, 0), epoch_of(shuffled, 1));
  EXPECT_NE(epoch_of(shuffled, 0), epoch_of(other_seed, 0));
  EXPECT_EQ(epoch_of(shuffled, 1), epoch_of(other_batch_size, 1));
}

TEST(RowOrder, PackedStepsAreFullAndEachEpochHasEveryRowOnce) {
  constexpr int64_t kStepTokens = 40;
  std::vector<int32_t> lengths(200);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = static_cast<int32_t>(2 + i * 7 % 13);
  std::vector<int64_t> in_file(lengths.size());
  std::iota(in_file.begin(), in_file.end(), 0);
  RowOrder order = RowOrder::packed(lengths, kStepTokens, 1);
  for (int64_t step = 1; step <= 3 * order.steps_per_epoch(); ++step) {
    int64_t tokens = 0;
    for (const int64_t row : order.batch(step)) tokens += lengths[row];
    EXPECT_LE(tokens, kStepTokens);
    EXPECT_GT(tokens, step % order.steps_per_epoch() == 0 ? 0 : kStepTokens - 14);
    EXPECT_LE(std::ssize(order.batch(step)), order.most_rows());
  }
  for (const int64_t epoch : {0, 1, 2})
    EXPECT_THAT(epoch_of(order, epoch), testing::UnorderedElementsAreArray(in_file));
  EXPECT_NE(epoch_of(order, 0), epoch_of(order, 1));
  RowOrder resumed = RowOrder::packed(lengths, kStepTokens, 1);
  EXPECT_EQ(epoch_of(resumed, 2), epoch_of(order, 2));
  RowOrder plain = RowOrder::packed(lengths, kStepTokens, std::nullopt);
  EXPECT_EQ(epoch_of(plain, 1), in_file);
  EXPECT_THAT(plain.batch(1), testing::ElementsAre(0, 1, 2, 3, 4, 5));  // 2 + 9 + 3 + 10 + 4 + 11, and 5 is too many.
}

double tokens_of(const Example& row) { return static_cast<double>(row.tokens()); }

TEST(Partition, EachRowGoesToOneRankWithinTheLimitsAndLoadsAreEven) {
  std::vector<Example> rows = rows_of(40);
  const Batch batch = batch_of(rows);
  for (const int ranks : {1, 3, 64}) {
    Batch seen;
    std::vector<int64_t> loads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      for (const Batch& micro_batch : partition(batch, ranks, rank, {.rows = 3, .tokens = 40}, tokens_of)) {
        int64_t tokens = 0;
        for (const Example* row : micro_batch) tokens += row->tokens();
        EXPECT_TRUE(micro_batch.size() == 1 || (micro_batch.size() <= 3 && tokens <= 40));
        loads[rank] += tokens;
        seen.insert(seen.end(), micro_batch.begin(), micro_batch.end());
      }
    }
    EXPECT_THAT(seen, testing::UnorderedElementsAreArray(batch));
    if (ranks == 3) {
      EXPECT_LE(std::ranges::max(loads) - std::ranges::min(loads), 8);
    }
  }
}

TEST(Partition, AllRanksGetAsManyMicroBatchesTheLargestFirst) {
  std::vector<Example> rows = rows_of(40);
  const Batch batch = batch_of(rows);
  const auto tokens_in = [](const Batch& micro_batch) {
    int64_t tokens = 0;
    for (const Example* row : micro_batch) tokens += row->tokens();
    return tokens;
  };
  for (const int ranks : {2, 7, 64}) {
    const size_t count = partition(batch, ranks, 0, {.rows = 3, .tokens = 40}, tokens_of).size();
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<Batch> mine = partition(batch, ranks, rank, {.rows = 3, .tokens = 40}, tokens_of);
      EXPECT_EQ(mine.size(), count);
      EXPECT_TRUE(std::ranges::is_sorted(mine, std::greater{}, tokens_in));
    }
  }
}

TEST(Partition, ALongRowHasARankToItself) {
  std::vector<Example> rows(7, example_of(Tokens(5), {Tokens(5)}));
  rows[3].prompt.resize(55);
  const Batch batch = batch_of(rows);
  EXPECT_THAT(partition(batch, 2, 0, {.rows = 8, .tokens = 100}, tokens_of), ElementsAre(ElementsAre(&rows[3])));
}

TEST(Partition, RanksAreEvenInCostAndNoMicroBatchOutgrowsAnEqualShare) {
  std::vector<Example> rows(4, example_of(Tokens(6), {Tokens(1)}));
  rows[1].prompt.resize(9);
  const Batch batch = batch_of(rows);
  const auto quadratic = [](const Example& row) { return tokens_of(row) * tokens_of(row); };
  const MicroBatchLimits limits{.rows = 8, .tokens = 100};
  EXPECT_THAT(partition(batch, 2, 0, limits, tokens_of), ElementsAre(ElementsAre(&rows[1], &rows[3])));
  EXPECT_THAT(partition(batch, 2, 0, limits, quadratic), ElementsAre(ElementsAre(&rows[1]), testing::IsEmpty()));
  // The three short rows have 21 tokens, and two of the longest 20.
  EXPECT_THAT(partition(batch, 2, 1, limits, quadratic),
              ElementsAre(ElementsAre(&rows[0], &rows[3]), ElementsAre(&rows[2])));
}

TEST(PackedBatch, ThePromptIsStoredOnceAndItsLastTokenPredictsBothAnswers) {
  Example first = example_of({9}, {{8}, {7}});
  Example second = example_of({1, 2, 3}, {{4, 5}, {6}});
  const PackedBatch packed({&first, &second}, Scored::kPromptsAndCompletions);
  EXPECT_THAT(packed.tokens().ids, ElementsAre(9, 8, 7, 1, 2, 3, 4, 5, 6));
  EXPECT_THAT(packed.tokens().positions, ElementsAre(0, 1, 1, 0, 1, 2, 3, 4, 3));
  EXPECT_THAT(packed.targets().labels, ElementsAre(8, 7, 2, 3, 4, 5, 6));
  EXPECT_THAT(packed.targets().sources, ElementsAre(0, 0, 3, 4, 5, 6, 5));
  EXPECT_THAT(packed.tokens().segments[3], testing::FieldsAre(3, 3, 3, 3, 0, 0, 2));
  EXPECT_THAT(packed.tokens().segments[5], testing::FieldsAre(8, 1, 8, 1, 3, 3, 0));

  std::vector<float> values{0, 1, 2, 3, 4, 5, 6};
  EXPECT_THAT(packed.values_of(1, values).prompt, ElementsAre(2, 3));
  EXPECT_THAT(packed.values_of(1, values).completions[kChosen], ElementsAre(4, 5));
  EXPECT_THAT(PackedBatch({&second}, Scored::kCompletions).targets().labels, ElementsAre(4, 5, 6));
}

TEST(PackedBatch, EachCompletionHasItsOwnLossMask) {
  Example row = example_of({1}, {{2, 3, 4}, {5, 6}});
  row.completions[0].loss_mask = {true, false, true};
  row.completions[1].loss_mask = {false, true};
  const PackedBatch packed({&row}, Scored::kCompletions);
  EXPECT_THAT(packed.targets().labels, ElementsAre(2, 4, 6));
  EXPECT_THAT(packed.targets().sources, ElementsAre(0, 2, 4));
}

}  // namespace
}  // namespace preftune::data
